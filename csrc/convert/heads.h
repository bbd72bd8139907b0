#pragma once

#include "convert/op.h"

namespace trtcore::convert {

// These convert the nodes that passes write for the heads of attention. They are not ATen's, so no registry lists them.
Results rotate(Op& op);
Results split_heads(Op& op);

}  // namespace trtcore::convert
