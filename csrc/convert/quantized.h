// Converters for the nodes that graph/precision.h adds.
#pragma once

#include "convert/op.h"

namespace trtcore::convert {

Results dequantize(Op& op);
Results round_to_float8(Op& op);

}  // namespace trtcore::convert
