#pragma once

#include "convert/op.h"

namespace trtcore::convert {

// Converts the nodes that graph::fuse_rotary_embeddings writes. They are not ATen's, so no registry lists them.
Results rotate(Op& op);

}  // namespace trtcore::convert
