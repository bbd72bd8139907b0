#include "convert/quantized.h"

namespace trtcore::convert {

Results dequantize(Op& op) {
  const int axis = op.axis("dim", static_cast<int>(op.shape().size()));
  return dequantized_constant(op.weights("self"), values(op.shape()), op.tensor("scale"), axis);
}

Results round_to_float8(Op& op) { return net::round_to_float8(op.tensor("self"), op.real("scale")); }

}  // namespace trtcore::convert
