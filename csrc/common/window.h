#pragma once

#include <algorithm>

#include "common/size.h"

namespace trtcore {

// Whether trtcore's own kernel slides such a window over an image (batch, channels, height, width).
inline bool has_window_kernel(const Ints& image, const Ints& size, const Ints& stride) {
  // The kernel is unrolled, and counts within one image in 32 bits.
  constexpr std::int64_t kLargestSide = 9;
  constexpr std::int64_t kLargestStride = 3;
  constexpr std::int64_t kMostElements = 1 << 29;
  return std::ranges::max(size) <= kLargestSide && std::ranges::max(stride) <= kLargestStride &&
         image[1] * (image[2] + kLargestSide) * (image[3] + kLargestSide) <= kMostElements;
}

}  // namespace trtcore
