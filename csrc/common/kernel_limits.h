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

inline bool has_resize_kernel(const Ints& image, const Ints& sides) {
  // It counts all results, and the elements of one row, in 32 bits. Float32 must tell the places in a side apart.
  constexpr std::int64_t kLongestSide = 1 << 15;
  constexpr std::int64_t kMostElements = 1 << 30;
  return sides.size() == 2 && std::ranges::min(sides) > 0 &&
         std::max({image[2], image[3], sides[0], sides[1]}) <= kLongestSide && image[1] * image[3] <= kMostElements &&
         image[0] * image[1] <= kMostElements / sides[0] / sides[1];
}

inline bool has_global_pooling_kernel(DType dtype, const Ints& image) {
  // A thread takes 8 channels, and counts the pixels in 32 bits.
  constexpr std::int64_t kMostOfEither = 1 << 29;
  return is_half(dtype) && image.size() == 4 && image[1] % 8 == 0 &&
         std::max(image[0] * image[1], image[2] * image[3]) <= kMostOfEither;
}

inline bool has_group_norm_kernel(const Ints& image) {
  // A block has 512 threads, and each takes 4 or 8 channels of one pixel.
  constexpr std::int64_t kMostChannels = 2048;
  constexpr std::int64_t kMostPixels = 1 << 29;
  return image[1] % 4 == 0 && image[1] <= (image[1] % 8 == 0 ? 2 : 1) * kMostChannels &&
         image[2] * image[3] <= kMostPixels;
}

inline bool has_first_convolution_kernel(DType dtype, const Ints& image, const Ints& kernel, const Ints& stride,
                                         const Ints& padding) {
  if (!is_half(dtype) || image.size() != 4 || kernel.size() != 4 || stride.size() != 2 || padding.size() != 2)
    return false;
  constexpr std::int64_t kMostChannels = 8;
  constexpr std::int64_t kMostFilters = 128;
  constexpr std::int64_t kLargestSide = 16;
  constexpr std::int64_t kMostPixels = 1 << 27;
  const auto fits = [&](int axis) {
    return stride[axis] > 0 && padding[axis] >= 0 &&
           std::max({kernel[axis + 2], stride[axis], padding[axis]}) <= kLargestSide &&
           image[axis + 2] + (2 * padding[axis]) >= kernel[axis + 2];
  };
  if (std::ranges::min(kernel) < 1 || kernel[1] != image[1] || kernel[1] > kMostChannels || kernel[0] > kMostFilters ||
      kernel[0] % 8 != 0 || !fits(0) || !fits(1) || image[0] * image[2] * image[3] > kMostPixels)
    return false;
  // The padded weights, and the pixels for a square of 16 by 16 results, must fit a block's shared memory.
  constexpr std::int64_t kMostElements = 21 << 10;
  const auto padded = [](std::int64_t count, std::int64_t unit) { return (count + unit - 1) / unit * unit; };
  const auto reach = [&](int axis) { return (15 * stride[axis]) + kernel[axis + 2]; };
  return (padded(kernel[0], 32) * padded(kernel[1] * kernel[2] * kernel[3], 16)) + (kernel[1] * reach(0) * reach(1)) <=
         kMostElements;
}

inline bool has_last_convolution_kernel(DType dtype, const Ints& image, const Ints& kernel, const Ints& padding) {
  if (!is_half(dtype) || image.size() != 4 || kernel.size() != 4 || padding.size() != 2) return false;
  // With more filters, other kernels have enough to multiply.
  constexpr std::int64_t kMostFilters = 7;
  constexpr std::int64_t kLargestSide = 9;
  // It counts the strips, and the elements of one image, in 32 bits.
  constexpr std::int64_t kMostCounted = 1 << 30;
  const auto fits = [&](int axis) {
    return padding[axis] >= 0 && std::max(kernel[axis + 2], padding[axis]) <= kLargestSide &&
           image[axis + 2] + (2 * padding[axis]) >= kernel[axis + 2];
  };
  return std::ranges::min(kernel) > 0 && kernel[0] <= kMostFilters && kernel[1] == image[1] && kernel[1] % 8 == 0 &&
         fits(0) && fits(1) &&
         std::max(image[0], image[1]) * (image[2] + (2 * kLargestSide)) * (image[3] + (2 * kLargestSide)) <=
             kMostCounted;
}

// `rows` counts the steps of all sequences.
inline bool has_recurrence_kernel(DType dtype, std::int64_t rows, std::int64_t units) {
  // A cluster has up to 16 blocks, in pairs, and each has 32 units.
  constexpr std::int64_t kMostUnits = 512;
  constexpr std::int64_t kMostRows = 1 << 26;
  return is_half(dtype) && rows > 0 && rows <= kMostRows && units > 0 && units <= kMostUnits && units % 64 == 0;
}

inline bool has_fused_kernel(DType dtype, std::int64_t rows, std::int64_t columns, std::int64_t terms) {
  // The copy engine moves 16 bytes at a time, and tiles are counted in 32 bits.
  constexpr std::int64_t kLongestSide = 1 << 22;
  return is_half(dtype) && std::min({rows, columns, terms}) > 0 && std::max({rows, columns, terms}) <= kLongestSide &&
         terms % 8 == 0 && columns % 8 == 0;
}

inline bool has_quantized_kernel(DType dtype, DType stored, std::int64_t rows, std::int64_t columns,
                                 std::int64_t terms) {
  // A row is rounded within one block.
  constexpr std::int64_t kMostTerms = 24 << 10;
  return has_fused_kernel(dtype, rows, columns, terms) && (stored == DType::Int8 || stored == DType::Float8E4M3) &&
         terms <= kMostTerms && terms % 16 == 0;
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
