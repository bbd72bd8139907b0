#include "convert/heads.h"

namespace trtcore::convert {

Results rotate(Op& op) {
  const Tensor x = op.tensor("self");
  const Size half = floor_div(x.size(3), 2);
  const auto table = [&](const std::string& name) {
    return expand(narrow(squeeze(with_rank(op.tensor(name), 4), 1), 2, 0, half), {x.size(0), x.size(2), half});
  };
  const Tensor cos = table("cos");
  return rotary_embedding(x, cos, table("sin"));
}

Results split_heads(Op& op) {
  const Shape& each = op.shape();
  const Tensor thirds = reshape(op.tensor("self"), {each[0], each[2], op.output_count(), each[1], each[3]});
  Tensor moved = permute(thirds, {2, 0, 3, 1, 4});
  // Before attention with wide sums, TensorRT would take the product apart again if it could follow the heads.
  if (moved.dtype == DType::Float16) moved = reshape(moved, {op.output_count(), each[0] * each[1], each[2], each[3]});
  Results results;
  for (int third = 0; third < op.output_count(); ++third) results.push_back(reshape(narrow(moved, 0, third, 1), each));
  return results;
}

}  // namespace trtcore::convert
