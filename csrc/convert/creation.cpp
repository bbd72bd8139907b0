// Operators that make a tensor from numbers.
#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

void ignore_placement(Op& op) {
  op.ignore({"self", "size", "stride", "physical_layout", "dtype", "layout", "device", "pin_memory", "memory_format"});
}

Converter filled(const std::string& value) {
  return [=](Op& op) {
    ignore_placement(op);
    return op.operand(value, op.dtype());
  };
}

Tensor uninitialised(Op& op) {
  ignore_placement(op);
  return op.builder().scalar(carrier(op.dtype()), 0);
}

Tensor arange(Op& op) {
  ignore_placement(op);
  op.ignore({"end"});
  const DType dtype = is_float(op.dtype()) ? DType::Float32 : DType::Int64;
  Tensor steps = cast(iota(op.builder(), op.shape()[0]), dtype);
  if (op.has("step")) steps = steps * op.operand("step", dtype);
  return op.has("start") ? steps + op.operand("start", dtype) : steps;
}

}  // namespace

void add_creation(Registry& registry) {
  registry.add({"full", "full_like"}, filled("fill_value"));
  registry.add({"fill.Scalar", "fill.Tensor"}, filled("value"));
  registry.add({"scalar_tensor"}, filled("s"));
  registry.add({"empty.memory_format", "empty_strided", "empty_permuted", "empty_like"}, uninitialised);
  registry.add({"arange", "arange.start", "arange.start_step"}, arange);
}

}  // namespace trtcore::convert
