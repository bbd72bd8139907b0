// A modulated norm scales and shifts a large tensor by vectors that are cut from one small tensor. TensorRT makes all
// those cuts in the kernel of the first large tensor, and again for each of its rows, which is five times as slow.
#pragma once

#include "network/layers.h"

namespace trtcore::net {

// The operand of a pointwise layer again. If it is the first such vector of its tensor, it is behind a layer that
// TensorRT does not fuse, so that the cuts get a small kernel of their own. It has the rank of `result`.
Tensor cut_beforehand(const Tensor& operand, const Shape& result);

}  // namespace trtcore::net
