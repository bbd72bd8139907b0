// A convolution of an image with few channels, as a model's first layer has. It reads the image as callers store it,
// with its channels first, and writes them last. Each pixel's whole window is one row of a product on the tensor cores.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

// A block computes squares of the result, and each of its warps two rows of them.
inline constexpr int kSquareSide = 16;
inline constexpr int kSquareThreads = kSquareSide / 2 * kWarp;
// The terms and the filters are padded to multiples of these.
inline constexpr int kTermsAtOnce = 16;
inline constexpr int kFiltersAtOnce = 32;

struct FirstConvolution {
  const void* input;
  const void* weights;
  // It may be null.
  const float* bias;
  void* output;
  int images, height, width, result_height, result_width, padding_above, padding_left;
};

#if __CUDA_ARCH__ >= 800
template <class Type, int kFilters, int kChannels, int kHeight, int kWidth, int kDown, int kAcross,
          Activation kActivation>
TRTCORE_INLINE void convolve_first(const FirstConvolution& job) {
  using Element = typename Type::Element;
  constexpr int kTerms = kChannels * kHeight * kWidth;
  constexpr int kSteps = ((kTerms - 1) / kTermsAtOnce) + 1;
  // An instruction takes 8 filters.
  constexpr int kSets = (((kFilters - 1) / kFiltersAtOnce) + 1) * 4;
  // The patch is what a square reads.
  constexpr int kPatchHeight = ((kSquareSide - 1) * kDown) + kHeight;
  constexpr int kPatchWidth = ((kSquareSide - 1) * kAcross) + kWidth;
  // A thread loads one column of every so many of its rows.
  constexpr int kRowsAtOnce = kSquareThreads / kPatchWidth;
  constexpr int kLoads = ((kPatchHeight - 1) / kRowsAtOnce) + 1;
  // In each step a thread has four neighbouring terms. `offsets` has their places in the patch.
  __shared__ Lanes<unsigned, 2> weights[kSteps][kSets][kWarp];
  __shared__ Lanes<int, 4> offsets[kSteps][4];
  __shared__ Lanes<float, 8> bias[kSets];
  __shared__ Element patch[kChannels * kPatchHeight * kPatchWidth];

  const int lane = threadIdx.x % kWarp;
  const int warp = threadIdx.x / kWarp;
  const int across = ((job.result_width - 1) / kSquareSide) + 1;
  const int down = ((job.result_height - 1) / kSquareSide) + 1;
  const int squares = job.images * down * across;
  const int first_row = threadIdx.x < kRowsAtOnce * kPatchWidth ? threadIdx.x / kPatchWidth : kPatchHeight;
  const auto each_load = [&](const auto& visit) {
    TRTCORE_UNROLL for (int turn = 0; turn < kLoads; ++turn) {
      TRTCORE_UNROLL for (int channel = 0; channel < kChannels; ++channel) {
        visit(channel, turn, first_row + (turn * kRowsAtOnce) < kPatchHeight);
      }
    }
  };
  Element loaded[kChannels][kLoads];
  const auto load = [&](int square) {
    const int top = (square / across % down * kSquareSide * kDown) - job.padding_above + first_row;
    const unsigned x = (square % across * kSquareSide * kAcross) - job.padding_left + (threadIdx.x % kPatchWidth);
    const int first_plane = square / across / down * kChannels;
    each_load([&](int channel, int turn, bool is_in_patch) {
      const unsigned y = top + (turn * kRowsAtOnce);
      const unsigned at = ((((first_plane + channel) * job.height) + y) * job.width) + x;
      const bool reads = is_in_patch && y < job.height && x < job.width;
      loaded[channel][turn] = reads ? static_cast<const Element*>(job.input)[at] : 0;
    });
  };

  wait_for_earlier_kernels();
  load(blockIdx.x);
  TRTCORE_UNROLL for (int turn = 0; turn < ((kSteps * kSets) + 7) / 8; ++turn) {
    const int at = min((turn * 8) + warp, (kSteps * kSets) - 1);
    const int set = at % kSets;
    // In this order, four sets give each thread 8 neighbouring channels of the result.
    const int filter = (set / 4 * kFiltersAtOnce) + (lane / 8 * 8) + (set % 4 * 2) + (lane / 4 % 2);
    const auto weight = [&](int within) -> unsigned {
      const int term = (at / kSets * kTermsAtOnce) + (lane % 4 * 4) + within;
      return filter < kFilters && term < kTerms ? static_cast<const Element*>(job.weights)[(filter * kTerms) + term]
                                                : 0;
    };
    weights[at / kSets][set][lane] = {weight(0) | (weight(1) << 16), weight(2) | (weight(3) << 16)};
  }
  for (int at = threadIdx.x; at < kSteps * kTermsAtOnce; at += kSquareThreads) {
    const int row = (at / (kHeight * kWidth) * kPatchHeight) + (at / kWidth % kHeight);
    offsets[at / kTermsAtOnce][at / 4 % 4].at[at % 4] = at < kTerms ? (row * kPatchWidth) + (at % kWidth) : 0;
  }
  if (const int at = threadIdx.x; at < 8 * kSets)
    bias[at / 8].at[at % 8] = job.bias && at < kFilters ? job.bias[at] : 0;

  for (int square = blockIdx.x; square < squares; square += gridDim.x) {
    __syncthreads();
    each_load([&](int channel, int turn, bool is_in_patch) {
      const int row = (channel * kPatchHeight) + (turn * kRowsAtOnce);
      if (is_in_patch) patch[(row * kPatchWidth) + threadIdx.x] = loaded[channel][turn];
    });
    __syncthreads();
    if (square + gridDim.x < squares) load(square + gridDim.x);

    // A thread has one pixel of each half of each of its warp's two rows.
    const Element* corner = patch + (2 * warp * kDown * kPatchWidth) + (lane / 4 * kAcross);
    float sums[2][kSets][4]{};
    TRTCORE_UNROLL for (int step = 0; step < kSteps; ++step) {
      const Lanes<int, 4> places = offsets[step][lane % 4];
      unsigned pixels[2][4];
      TRTCORE_UNROLL for (int at = 0; at < 8; ++at) {
        // A term that only pads is zero, or its zero weight would spread a NaN.
        const auto term = [&](int within) -> unsigned {
          const Element x = corner[places.at[within] + (at / 4 * kDown * kPatchWidth) + (at % 2 * 8 * kAcross)];
          return step + 1 < kSteps || (step * kTermsAtOnce) + (lane % 4 * 4) + within < kTerms ? x : 0;
        };
        pixels[at / 4][at % 4] = term(at & 2) | (term((at & 2) + 1) << 16);
      }
      TRTCORE_UNROLL for (int set = 0; set < kSets; ++set) {
        const Lanes<unsigned, 2> filters = weights[step][set][lane];
        TRTCORE_UNROLL for (int row = 0; row < 2; ++row) add_product(Type{}, sums[row][set], pixels[row], filters.at);
      }
    }

    TRTCORE_UNROLL for (int first = 0; first < kSets; first += 4) {
      const int run = first + (lane % 4);
      const Lanes<float, 8> terms = bias[run];
      TRTCORE_UNROLL for (int at = 0; at < 4; ++at) {
        Lanes<unsigned, 4> words;
        TRTCORE_UNROLL for (int word = 0; word < 4; ++word) {
          const auto result = [&](int side) {
            return activated<Type>(sums[at / 2][first + word][(at % 2 * 2) + side] + terms.at[(2 * word) + side],
                                   kActivation);
          };
          words.at[word] = Type::paired(result(0), result(1));
        }
        const int y = (square / across % down * kSquareSide) + (2 * warp) + (at / 2);
        const int x = (square % across * kSquareSide) + (at % 2 * 8) + (lane / 4);
        const long long pixel = (((1LL * (square / across / down) * job.result_height) + y) * job.result_width) + x;
        if (y < job.result_height && x < job.result_width && run < kFilters / 8) {
          static_cast<Lanes<unsigned, 4>*>(job.output)[(pixel * (kFilters / 8)) + run] = words;
        }
      }
    }
  }
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
