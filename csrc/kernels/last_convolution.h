// A convolution with fewer than eight filters, as a model's last layer has. It reads an image with its channels last,
// and writes them first, as callers want them. Other kernels fetch every pixel again for each place of the window.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

// A warp reads a strip of this many columns and a few rows, and computes the results whose windows lie within it.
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
  constexpr int kLines = kRows + kHeight - 1;
  constexpr int kResults = kStripWidth - kWidth + 1;
  constexpr int kHalf = kStripWidth / 2;
  const int strip = (blockIdx.x * (kStripThreads / kWarp)) + (threadIdx.x / kWarp);
  if (strip >= job.strips) return;
  // A thread has this column of each half of the strip.
  const int quad = threadIdx.x % kWarp / 4;
  const int across = ((job.result_width - 1) / kResults) + 1;
  const int down = ((job.result_height - 1) / kRows) + 1;
  const int top = strip % down * kRows;
  const int left = (strip / down % across * kResults) + quad;
  const long long image = strip / down / across;
  const Run* pixels = static_cast<const Run*>(job.input) + (image * job.height * job.width * kRuns);

  // Each column of the window has sums of its own, so that no pixel is read twice. They are shifted at the end.
  float sums[kRows][kWidth][4]{};
#pragma unroll 1
  for (int first = 0; first < kRuns; first += 4) {
    const int run = first + (threadIdx.x % 4);
    Run lines[kLines][2];
    TRTCORE_UNROLL for (int at = 0; at < 2 * kLines; ++at) {
      const unsigned y = top + (at / 2) - job.padding_above;
      const unsigned x = left + (at % 2 * kHalf) - job.padding_left;
      const bool reads = run < kRuns && y < job.height && x < job.width;
      lines[at / 2][at % 2] = Type::choose(reads, pixels, (((y * job.width) + x) * kRuns) + run, Run{});
    }
    TRTCORE_UNROLL for (int place = 0; place < kHeight * kWidth; ++place) {
      const Run weights = Type::choose(run < kRuns && quad < job.filters, static_cast<const Run*>(job.weights),
                                       (((quad * kHeight * kWidth) + place) * kRuns) + run, Run{});
      TRTCORE_UNROLL for (int at = 0; at < 2 * kRows; ++at) {
        const auto& [near, far] = lines[(at / 2) + (place / kWidth)];
        const int word = at % 2 * 2;
        const unsigned terms[]{near.at[word], far.at[word], near.at[word + 1], far.at[word + 1]};
        add_product(Type{}, sums[at / 2][place % kWidth], terms, weights.at + word);
      }
    }
  }

  TRTCORE_UNROLL for (int side = 0; side < 2; ++side) {
    const int filter = (threadIdx.x % 4 * 2) + side;
    const float bias = job.bias != nullptr && filter < job.filters ? job.bias[filter] : 0;
    const long long start = (((((image * job.filters) + filter) * job.result_height) + top) * job.result_width) + left;
    TRTCORE_UNROLL for (int row = 0; row < kRows; ++row) {
      float totals[]{bias, bias};
      TRTCORE_UNROLL for (int column = 0; column < kWidth; ++column) {
        const float near = __shfl_sync(~0U, sums[row][column][side], threadIdx.x + (4 * column));
        const float far = __shfl_sync(~0U, sums[row][column][side + 2], threadIdx.x + (4 * column));
        totals[0] += quad + column < kHalf ? near : far;
        totals[1] += far;
      }
      auto* results = static_cast<typename Type::Element*>(job.output) + start + (row * job.result_width);
      TRTCORE_UNROLL for (int x = 0; x < kStripWidth; x += kHalf) {
        const bool writes =
            filter < job.filters && top + row < job.result_height && quad + x < kResults && left + x < job.result_width;
        if (writes) results[x] = Type::narrowed(totals[x / kHalf]);
      }
    }
  }
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
