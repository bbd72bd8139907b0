// The kernel for the mean over the pixels of half images with their channels last, as in squeeze and excitation.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

inline constexpr int kMeanThreads = 512;
// A thread reads a run of this many channels.
inline constexpr int kMeanLanes = 8;

struct PixelMean {
  const void* input;
  void* output;
  int pixels;
  int runs;
  // A block takes so many runs of every pixel of one image. It is a power of two, up to a warp.
  int runs_in_block;
};

#ifdef __CUDACC__
template <class Type>
TRTCORE_INLINE void average_pixels(const PixelMean& job) {
  using Elements = Lanes<typename Type::Element, kMeanLanes>;
  __shared__ float of_warps[kMeanThreads / kWarp][kWarp * kMeanLanes];
  const int blocks_in_image = ((job.runs - 1) / job.runs_in_block) + 1;
  const long long image = blockIdx.x / blocks_in_image;
  const int first = blockIdx.x % blocks_in_image * job.runs_in_block;
  const int run = first + (threadIdx.x % job.runs_in_block);
  const int step = kMeanThreads / job.runs_in_block;
  const Elements* input = static_cast<const Elements*>(job.input) + (image * job.pixels * job.runs) + run;
  float sums[kMeanLanes]{};
  // Loads that are issued together wait for memory only once.
  constexpr int kAtOnce = 8;
  for (int start = threadIdx.x / job.runs_in_block; start < job.pixels; start += kAtOnce * step) {
    Elements stored[kAtOnce];
    TRTCORE_UNROLL for (int at = 0; at < kAtOnce; ++at) {
      const int pixel = start + (at * step);
      stored[at] = Type::choose(run < job.runs && pixel < job.pixels, input, 1LL * pixel * job.runs, Elements{});
    }
    TRTCORE_UNROLL for (const Elements& each : stored) {
      TRTCORE_UNROLL for (int lane = 0; lane < kMeanLanes; ++lane) sums[lane] += Type::widened(each.at[lane]);
    }
  }
  for (int distance = kWarp / 2; distance >= job.runs_in_block; distance /= 2) {
    TRTCORE_UNROLL for (float& sum : sums) sum += __shfl_xor_sync(~0U, sum, distance);
  }
  TRTCORE_UNROLL for (int lane = 0; lane < kMeanLanes; ++lane) {
    of_warps[threadIdx.x / kWarp][(threadIdx.x % kWarp * kMeanLanes) + lane] = sums[lane];
  }
  __syncthreads();
  if (threadIdx.x >= min(job.runs_in_block, job.runs - first) * kMeanLanes) return;
  float total = 0;
  TRTCORE_UNROLL for (const auto& each : of_warps) total += each[threadIdx.x];
  static_cast<typename Type::Element*>(job.output)[(((image * job.runs) + first) * kMeanLanes) + threadIdx.x] =
      Type::narrowed(total / job.pixels);
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
