// Rounds each row of a linear layer's input to int8 or float8, for the product in tiles.h.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

// Some warps round one row, and each thread holds up to this many runs of this many terms.
inline constexpr int kRunsOfThread = 3;
inline constexpr int kTermsInRun = 8;
// Smaller blocks take longer to start than to run, so short rows share one.
inline constexpr int kWarpsOfBlock = 8;
// Keeps a row of zeros from being divided by zero.
inline constexpr float kSmallestPeak = 1e-30F;

struct Rounding {
  const void* input;
  // A factor for each term, or null.
  const float* smoothing;
  void* elements;
  float* steps;
  // The step of all rows, or 0 if each takes the one that just covers it.
  float step;
  int rows, terms;
};

#if __CUDA_ARCH__ == 900
struct int8 {
  static constexpr float kLargest = 127;
  static TRTCORE_INLINE unsigned packed(const float* x) {
    unsigned word = 0;
    TRTCORE_UNROLL for (int at = 2; at >= 0; at -= 2) {
      asm("cvt.pack.sat.s8.s32.b32 %0, %1, %2, %0;"
          : "+r"(word)
          : "r"(__float2int_rn(x[at + 1])), "r"(__float2int_rn(x[at])));
    }
    return word;
  }
};

struct float8_e4m3fn {
  static constexpr float kLargest = 448;
  static TRTCORE_INLINE unsigned packed(const float* x) {
    unsigned word;
    asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
        "mov.b32 %0, {a, b}; }"
        : "=r"(word)
        : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
    return word;
  }
};

template <class Type, class Narrow, int kRows, int kWarps>
TRTCORE_INLINE void round_rows(const Rounding& job) {
  using Run = Lanes<typename Type::Element, kTermsInRun>;
  constexpr int kThreads = kWarps * kWarp;
  __shared__ float peaks[kRows][kWarps];
  const int slot = threadIdx.x / kThreads;
  const int thread = threadIdx.x % kThreads;
  // Rows and runs past the end repeat the last one, so that no load needs a branch.
  const int row = min((static_cast<int>(blockIdx.x) * kRows) + slot, job.rows - 1);
  const int runs = job.terms / kTermsInRun;
  const long long first = static_cast<long long>(row) * runs;
  const auto run_of = [&](int at) { return thread + (at * kThreads); };
  wait_for_earlier_kernels();
  let_next_kernel_start();
  Run given[kRunsOfThread];
  TRTCORE_UNROLL for (int at = 0; at < kRunsOfThread; ++at) {
    given[at] = static_cast<const Run*>(job.input)[first + min(run_of(at), runs - 1)];
  }
  float values[kRunsOfThread][kTermsInRun];
  float peak = kSmallestPeak;
  TRTCORE_UNROLL for (int at = 0; at < kRunsOfThread; ++at) {
    Lanes<float, kTermsInRun> factors{1, 1, 1, 1, 1, 1, 1, 1};
    if (job.smoothing) factors = reinterpret_cast<const decltype(factors)*>(job.smoothing)[min(run_of(at), runs - 1)];
    TRTCORE_UNROLL for (int term = 0; term < kTermsInRun; ++term) {
      values[at][term] = Type::widened(given[at].at[term]) * factors.at[term];
      peak = Type::maximum(peak, fabsf(values[at][term]));
    }
  }
  // Magnitudes are in the order of their bits, with NaN last.
  const auto of_warp = [](float x) { return __uint_as_float(__reduce_max_sync(~0U, __float_as_uint(x))); };
  peak = of_warp(peak);
  if constexpr (kWarps > 1) {
    if (thread % kWarp == 0) peaks[slot][thread / kWarp] = peak;
    __syncthreads();
    peak = of_warp(peaks[slot][thread % kWarp % kWarps]);
  }
  // Int8 has no NaN. The step carries one to every result of the row.
  const float step = job.step > 0 ? job.step + (0 * peak) : peak * (1 / Narrow::kLargest);
  if (thread == 0) job.steps[row] = step;
  const float inverse = __frcp_rn(step);
  TRTCORE_UNROLL for (int at = 0; at < kRunsOfThread; ++at) {
    TRTCORE_UNROLL for (float& value : values[at]) value *= inverse;
    const Lanes<unsigned, 2> words{Narrow::packed(values[at]), Narrow::packed(values[at] + 4)};
    if (run_of(at) < runs) static_cast<Lanes<unsigned, 2>*>(job.elements)[first + run_of(at)] = words;
  }
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
