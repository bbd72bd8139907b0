// Scatters that combine the values sent to one place. TensorRT's own scatter only overwrites.
#pragma once

#include <string>

#include "convert/op.h"

namespace trtcore::convert {

// Combines `updates` of shape (rows, count, width) into x of shape (rows, length, width), at `places` of shape
// (rows, count). `reduction` is sum, prod, mean, amax or amin. Without `include_self`, x counts only where
// nothing is sent.
Tensor scatter_reduce(const std::string& reduction, const Tensor& x, const Tensor& places, const Tensor& updates,
                      bool include_self);

}  // namespace trtcore::convert
