// Comparisons, logic and selection.
#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

Converter compare(Tensor (*relation)(const Tensor&, const Tensor&)) {
  return [=](Op& op) {
    const DType dtype = op.promoted({"self", "other"});
    return relation(numeric(op.operand("self", dtype)), numeric(op.operand("other", dtype)));
  };
}

Converter logical(const std::string& operation) {
  return
      [=](Op& op) { return elementwise(operation, op.operand("self", DType::Bool), op.operand("other", DType::Bool)); };
}

Tensor is_infinite(Op& op) {
  const Tensor x = op.tensor("self");
  return is_float(x.dtype) ? unary("ISINF", x) : op.builder().scalar(DType::Bool, false);
}

}  // namespace

void add_comparisons(Registry& registry) {
  using In = const Tensor&;
  registry.add({"eq.Tensor", "eq.Scalar"}, compare([](In a, In b) { return equal(a, b); }));
  registry.add({"ne.Tensor", "ne.Scalar"}, compare([](In a, In b) { return !equal(a, b); }));
  registry.add({"lt.Tensor", "lt.Scalar"}, compare([](In a, In b) { return a < b; }));
  registry.add({"gt.Tensor", "gt.Scalar"}, compare([](In a, In b) { return a > b; }));
  registry.add({"le.Tensor", "le.Scalar"}, compare([](In a, In b) { return (a < b) | equal(a, b); }));
  registry.add({"ge.Tensor", "ge.Scalar"}, compare([](In a, In b) { return (a > b) | equal(a, b); }));
  registry.add({"logical_and"}, logical("AND"));
  registry.add({"logical_or"}, logical("OR"));
  registry.add({"logical_xor"}, logical("XOR"));
  registry.add({"logical_not"}, [](Op& op) { return !op.operand("self", DType::Bool); });
  registry.add({"isnan"}, [](Op& op) { return is_nan(op.tensor("self")); });
  registry.add({"isinf"}, is_infinite);
  registry.add({"where.self"}, [](Op& op) {
    return select(op.operand("condition", DType::Bool), op.operand("self", op.dtype()),
                  op.operand("other", op.dtype()));
  });
  registry.add({"masked_fill.Scalar", "masked_fill.Tensor"}, [](Op& op) {
    return select(op.operand("mask", DType::Bool), op.operand("value", op.dtype()), op.tensor("self"));
  });
}

}  // namespace trtcore::convert
