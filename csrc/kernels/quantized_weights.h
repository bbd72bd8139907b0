// A linear layer whose weights alone are int8 or int4. A few rows are multiplied by the weights as they are stored.
// For more, the weights are written out in the input's type, for an ordinary product.
#pragma once

#ifndef __CUDACC__
#include <bit>

#include "kernels/elements.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

// A thread takes a run of this many weights of one output channel, which share their scale.
inline constexpr int kWeightsInRun = 32;
// One instruction multiplies this many output channels by this many rows, with four threads for each channel.
inline constexpr int kChannelsOfTile = 16;
inline constexpr int kRowsOfTile = 8;
inline constexpr int kThreadsOfChannel = 4;

struct QuantizedWeights {
  // Int4 has the first of two weights in the low half of a byte.
  const void* elements;
  // For each channel, one for each block of its terms.
  const float* scales;
  int channels, terms, blocks;
};

// The masked bits as a number, plus 2^23. They become that float's last digits, since a GPU converts integers slowly.
TRTCORE_INLINE float plus_two_to_23(unsigned word, unsigned mask) {
  constexpr unsigned kTwoTo23 = 0x4b000000U;
#ifdef __CUDACC__
  // The compiler would take three instructions for this.
  asm("lop3.b32 %0, %0, %1, %2, 0xea;" : "+r"(word) : "r"(mask), "r"(kTwoTo23));
  return __uint_as_float(word);
#else
  return std::bit_cast<float>((word & mask) | kTwoTo23);
#endif
}

// The weights of one run. Loading is apart from converting, so that several loads can be under way.
template <int kBits>
struct WeightRun {
  static constexpr int kInWord = 32 / kBits;
  using Words = Lanes<unsigned, kWeightsInRun / kInWord>;
  Words words;
  float scale;

  static TRTCORE_INLINE WeightRun load(const QuantizedWeights& weights, int channel, int run) {
    const long long first = channel;
    const int runs = weights.terms / kWeightsInRun;
    return {static_cast<const Words*>(weights.elements)[(first * runs) + run],
            weights.scales[(first * weights.blocks) + (run / (runs / weights.blocks))]};
  }

  TRTCORE_INLINE float at(int index) const {
    constexpr unsigned kSigns = kBits == 4 ? 0x88888888U : 0x80808080U;
    const int offset = index % kInWord * kBits;
    const unsigned word = (words.at[index / kInWord] ^ kSigns) >> (offset / 16 * 16);
    const unsigned unit = 1U << (offset % 16);
    const float sum = plus_two_to_23(word, ((1U << kBits) - 1) * unit);
    return (sum - static_cast<float>((1U << 23) + (unit << (kBits - 1)))) * (scale * (1.0F / static_cast<float>(unit)));
  }
};

// Writes out one of all the runs of the matrix.
template <class Type, int kBits>
TRTCORE_INLINE void write_out(const QuantizedWeights& weights, void* matrix, long long index) {
  const int runs = weights.terms / kWeightsInRun;
  if (index / runs >= weights.channels) return;
  const auto stored = WeightRun<kBits>::load(weights, static_cast<int>(index / runs), static_cast<int>(index % runs));
  Lanes<typename Type::Element, kWeightsInRun> wide{};
  TRTCORE_UNROLL for (int at = 0; at < kWeightsInRun; ++at) wide.at[at] = Type::narrowed(stored.at(at));
  static_cast<decltype(wide)*>(matrix)[index] = wide;
}

struct FewRows {
  QuantizedWeights weights;
  // The bias may be null. All three have the input's type.
  const void* input;
  const void* bias;
  void* result;
  int rows;
};

#if __CUDA_ARCH__ >= 800

// A block computes one tile of channels, and its warps share the terms. The instruction sums over terms in any order,
// so each thread gives it its own run of two channels, and the same run of one row.
template <class Type, int kBits, int kTerms, int kBlocks, int kTiles, int kWarps>
TRTCORE_INLINE void multiply_few_rows(FewRows job) {
  constexpr int kRuns = kTerms / kWeightsInRun;
  constexpr int kRunsAtOnce = kWarps * kThreadsOfChannel;
  constexpr int kRoundsAtOnce = kRuns > 2 * kRunsAtOnce ? 4 : (kRuns > kRunsAtOnce ? 2 : 1);
  constexpr int kHalf = kChannelsOfTile / 2;
  using Pairs = Lanes<unsigned, kWeightsInRun / 2>;
  // As constants, these need no division.
  job.weights.terms = kTerms;
  job.weights.blocks = kBlocks;
  const int warp = threadIdx.x / kWarp;
  const int group = threadIdx.x % kWarp / kThreadsOfChannel;
  const int member = threadIdx.x % kThreadsOfChannel;
  const int first = blockIdx.x * kChannelsOfTile;
  float sums[kTiles][4] = {};
  for (int start = 0; start < kRuns; start += kRoundsAtOnce * kRunsAtOnce) {
    const auto run_in = [&](int round) { return start + (round * kRunsAtOnce) + (warp * kThreadsOfChannel) + member; };
    // Channels, runs and rows past the end repeat the last one, so that no load needs a branch.
    WeightRun<kBits> stored[kRoundsAtOnce][2];
    TRTCORE_UNROLL for (int at = 0; at < 2 * kRoundsAtOnce; ++at) {
      const int channel = min(first + group + (at % 2 * kHalf), job.weights.channels - 1);
      stored[at / 2][at % 2] = WeightRun<kBits>::load(job.weights, channel, min(run_in(at / 2), kRuns - 1));
    }
    TRTCORE_UNROLL for (int round = 0; round < kRoundsAtOnce; ++round) {
      const int run = run_in(round);
      if (kRuns % (kRoundsAtOnce * kRunsAtOnce) != 0 && run >= kRuns) break;
      unsigned weights[kWeightsInRun];
      TRTCORE_UNROLL for (int at = 0; at < kWeightsInRun; ++at) {
        const WeightRun<kBits>& own = stored[round][at % 2];
        weights[at] = Type::paired(own.at(at / 2 * 2), own.at((at / 2 * 2) + 1));
      }
      TRTCORE_UNROLL for (int tile = 0; tile < kTiles; ++tile) {
        const int row = min((tile * kRowsOfTile) + group, job.rows - 1);
        const Pairs given = static_cast<const Pairs*>(job.input)[(row * kRuns) + run];
        TRTCORE_UNROLL for (int at = 0; at < kWeightsInRun; at += 4) {
          add_product(Type{}, sums[tile], weights + at, given.at + (at / 2));
        }
      }
    }
  }

  __shared__ float partial[kWarps][kTiles * kRowsOfTile][kChannelsOfTile];
  TRTCORE_UNROLL for (int at = 0; at < 4 * kTiles; ++at) {
    partial[warp][(at / 4 * kRowsOfTile) + (2 * member) + (at % 2)][group + (at / 2 % 2 * kHalf)] =
        sums[at / 4][at % 4];
  }
  __syncthreads();
  using Element = typename Type::Element;
  for (int at = threadIdx.x; at < job.rows * kChannelsOfTile; at += kWarps * kWarp) {
    const int row = at / kChannelsOfTile;
    const int channel = first + (at % kChannelsOfTile);
    if (channel >= job.weights.channels) continue;
    float sum = job.bias ? Type::widened(static_cast<const Element*>(job.bias)[channel]) : 0;
    TRTCORE_UNROLL for (int each = 0; each < kWarps; ++each) sum += partial[each][row][channel - first];
    static_cast<Element*>(job.result)[(row * job.weights.channels) + channel] = Type::narrowed(sum);
  }
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
