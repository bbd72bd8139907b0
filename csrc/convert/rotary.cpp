#include "convert/rotary.h"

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

}  // namespace trtcore::convert
