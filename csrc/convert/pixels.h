// Interpolation of uint8 images, which PyTorch does with 16-bit fixed-point weights, rounding after each axis.
#pragma once

#include "convert/op.h"

namespace trtcore::convert {

struct PixelFilter {
  // 1 for linear, 2 for cubic.
  int radius;
  bool antialias;
  bool align_corners;
};

// Resizes one axis of fixed length of an int32 tensor of bytes. `factor` is the user's scale factor, or 0.
Tensor interpolate_pixels(const Tensor& x, int axis, std::int64_t length, double factor, const PixelFilter& filter);

}  // namespace trtcore::convert
