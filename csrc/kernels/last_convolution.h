// A convolution with fewer than eight filters, as a model's last layer has. It reads an image with its channels last,
// and writes them first, as callers want them. Other kernels fetch every pixel again for each place of the window.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

// A warp computes a strip of the result, which has this many columns and a few rows.
inline constexpr int kStripWidth = 16;
inline constexpr int kStripThreads = 4 * kWarp;

struct LastConvolution {
  const void* input;
  // (filters, height, width, channels)
  const void* weights;
  // It may be null.
  const float* bias;
  void* output;
  int strips, filters, height, width, result_height, result_width, padding_above, padding_left;
};

#if __CUDA_ARCH__ >= 800
template <class Type, int kChannels, int kHeight, int kWidth, int kRows>
TRTCORE_INLINE void convolve_last(const LastConvolution& job) {
  // A run is 8 channels. Four threads take four runs of one pixel, and the same runs of one filter.
  using Run = Lanes<unsigned, 4>;
  constexpr int kRuns = kChannels / 8;
  // The weights for so many columns of the window fit a thread's registers.
  constexpr int kColumns = kWidth < 3 ? kWidth : 3;
  const int strip = (blockIdx.x * (kStripThreads / kWarp)) + (threadIdx.x / kWarp);
  if (strip >= job.strips) return;
  const int quad = threadIdx.x % kWarp / 4;
  const int across = ((job.result_width - 1) / kStripWidth) + 1;
  const int down = ((job.result_height - 1) / kRows) + 1;
  const int left = (strip % across * kStripWidth) + quad;
  const int top = strip / across % down * kRows;
  const long long image = strip / across / down;
  const Run* pixels = static_cast<const Run*>(job.input) + (image * job.height * job.width * kRuns);

  float sums[kRows][4]{};
  const auto add_columns = [&](int run, int first) {
    const auto exists = [&](int column) { return run < kRuns && first + column < kWidth; };
    Run weights[kHeight][kColumns];
    TRTCORE_UNROLL for (int at = 0; at < kHeight * kColumns; ++at) {
      const int place = (((quad * kHeight) + (at / kColumns)) * kWidth) + first + (at % kColumns);
      weights[at / kColumns][at % kColumns] =
          Type::choose(quad < job.filters && exists(at % kColumns), static_cast<const Run*>(job.weights),
                       (place * kRuns) + run, Run{});
    }
    TRTCORE_UNROLL for (int line = 0; line < kRows + kHeight - 1; ++line) {
      TRTCORE_UNROLL for (int column = 0; column < kColumns; ++column) {
        const auto load = [&](int offset) {
          const unsigned y = top + line - job.padding_above;
          const unsigned x = left + offset + first + column - job.padding_left;
          const bool reads = exists(column) && y < job.height && x < job.width;
          return Type::choose(reads, pixels, (((y * job.width) + x) * kRuns) + run, Run{});
        };
        const Run near = load(0);
        const Run far = load(kStripWidth / 2);
        TRTCORE_UNROLL for (int word = 0; word < 4; word += 2) {
          const unsigned terms[]{near.at[word], far.at[word], near.at[word + 1], far.at[word + 1]};
          TRTCORE_UNROLL for (int within = 0; within < kHeight; ++within) {
            const int row = line - within;
            if (row >= 0 && row < kRows) add_product(Type{}, sums[row], terms, weights[within][column].at + word);
          }
        }
      }
    }
  };
#pragma unroll 1
  for (int run = 0; run < kRuns; run += 4) {
#pragma unroll 1
    for (int first = 0; first < kWidth; first += kColumns) add_columns(run + (threadIdx.x % 4), first);
  }

  TRTCORE_UNROLL for (int at = 0; at < 4; ++at) {
    const int filter = (threadIdx.x % 4 * 2) + (at % 2);
    const int x = left + (at / 2 * (kStripWidth / 2));
    if (filter >= job.filters || x >= job.result_width) continue;
    const float bias = job.bias != nullptr ? job.bias[filter] : 0;
    const long long start = (((((image * job.filters) + filter) * job.result_height) + top) * job.result_width) + x;
    TRTCORE_UNROLL for (int row = 0; row < kRows; ++row) {
      auto* result = static_cast<typename Type::Element*>(job.output) + start + (row * job.result_width);
      if (top + row < job.result_height) *result = Type::narrowed(sums[row][at] + bias);
    }
  }
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
