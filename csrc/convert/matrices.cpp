// Matrix products.
#include <cmath>

#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

// As torch.matmul: a vector on either side, and integers too.
Tensor product(const Tensor& a, const Tensor& b, bool transpose_b = false) {
  if (b.rank() == 1) {
    const Tensor result = product(a, unsqueeze(b, 1));
    return squeeze(result, result.rank() - 1);
  }
  if (a.rank() == 1) {
    const Tensor result = product(unsqueeze(a, 0), b, transpose_b);
    return squeeze(result, result.rank() - 2);
  }
  return is_float(a.dtype) ? matmul(a, b, transpose_b) : matmul_by_terms(a, b, transpose_b, a.dtype);
}

Converter multiply(const std::string& second) {
  return [=](Op& op) { return product(op.tensor("self"), op.tensor(second)); };
}

// beta * self + alpha * (first @ second)
Converter multiply_add(const std::string& first, const std::string& second) {
  return [=](Op& op) {
    // The product alone may overflow float16 where its multiple does not.
    const bool shrinks = op.dtype() == DType::Float16 && std::abs(op.real("alpha")) < 1;
    const DType dtype = shrinks ? DType::Float32 : op.dtype();
    const Tensor result = product(op.operand(first, dtype), op.operand(second, dtype)) * op.real("alpha");
    const Tensor addend = op.operand("self", dtype);
    // A beta of 0 drops the addend, NaN and all.
    return op.real("beta") == 0 ? result : result + addend * op.real("beta");
  };
}

Tensor linear(Op& op) {
  const Tensor result = product(op.tensor("input"), op.tensor("weight"), true);
  return op.has("bias") ? result + op.operand("bias", op.dtype()) : result;
}

}  // namespace

void add_matrices(Registry& registry) {
  registry.add({"mm", "bmm"}, multiply("mat2"));
  registry.add({"matmul"}, multiply("other"));
  registry.add({"mv"}, multiply("vec"));
  registry.add({"dot"}, multiply("tensor"));
  registry.add({"addmm"}, multiply_add("mat1", "mat2"));
  registry.add({"baddbmm"}, multiply_add("batch1", "batch2"));
  registry.add({"linear"}, linear);
}

}  // namespace trtcore::convert
