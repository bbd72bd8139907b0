// Converters for the nodes that graph/quantization.h describes.
#pragma once

#include "convert/op.h"

namespace trtcore::convert {

Results dequantize(Op& op);
Results linear_of_quantized_weights(Op& op);
Results smooth(Op& op);
Results quantized_linear(Op& op);
Results quantized_convolution(Op& op);

}  // namespace trtcore::convert
