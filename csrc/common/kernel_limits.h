// What trtcore's own kernels take. Images are (batch, channels, height, width).
#pragma once

#include <algorithm>

#include "common/dtype.h"
#include "common/size.h"

namespace trtcore {

inline bool has_window_kernel(const Ints& image, const Ints& size, const Ints& stride) {
  // The kernel is unrolled, and counts within one image in 32 bits.
  constexpr std::int64_t kLargestSide = 9;
  constexpr std::int64_t kLargestStride = 3;
  constexpr std::int64_t kMostElements = 1 << 29;
  return std::ranges::max(size) <= kLargestSide && std::ranges::max(stride) <= kLargestStride &&
         image[1] * (image[2] + kLargestSide) * (image[3] + kLargestSide) <= kMostElements;
}

inline bool has_group_norm_kernel(const Ints& image) {
  // A block has 512 threads, and each takes 4 or 8 channels of one pixel.
  constexpr std::int64_t kMostChannels = 2048;
  constexpr std::int64_t kMostPixels = 1 << 29;
  return image[1] % 4 == 0 && image[1] <= (image[1] % 8 == 0 ? 2 : 1) * kMostChannels &&
         image[2] * image[3] <= kMostPixels;
}

inline bool has_quantized_kernel(DType dtype, DType stored, std::int64_t rows, std::int64_t columns,
                                 std::int64_t terms) {
  // A row is rounded within one block, and the copy engine moves 16 bytes at a time.
  constexpr std::int64_t kMostTerms = 24 << 10;
  constexpr std::int64_t kLongestSide = 1 << 22;
  return is_half(dtype) && (stored == DType::Int8 || stored == DType::Float8E4M3) &&
         std::min({rows, columns, terms}) > 0 && std::max(rows, columns) <= kLongestSide && terms <= kMostTerms &&
         terms % 16 == 0 && columns % 8 == 0;
}

// `stored` is uint8 for int4, and each output channel has so many blocks of terms with a scale of their own.
inline bool has_kernel_for_weights(DType dtype, DType stored, std::int64_t channels, std::int64_t terms,
                                   std::int64_t blocks) {
  // Four threads each take a run of 32 terms, which has one scale.
  constexpr std::int64_t kLongestSide = 1 << 22;
  return is_half(dtype) && (stored == DType::Int8 || stored == DType::UInt8) &&
         std::min({channels, terms, blocks}) > 0 && std::max(channels, terms) <= kLongestSide && terms % 128 == 0 &&
         terms % (32 * blocks) == 0;
}

}  // namespace trtcore
