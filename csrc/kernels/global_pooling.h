// The kernels for the mean or the maximum over the pixels of half images with their channels last.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

inline constexpr int kPoolingThreads = 512;
// A thread reads a run of this many channels.
inline constexpr int kPoolingLanes = 8;

struct GlobalPooling {
  const void* input;
  void* output;
  // (batch, chunks, channels). With one chunk it is null, and the first kernel writes the output.
  float* of_chunks;
  int pixels;
  int chunks;
  int runs;
  // A block takes so many runs of every pixel of one chunk of an image. It is a power of two, up to a warp.
  int runs_in_block;
};

#ifdef __CUDACC__
struct Mean {
  static constexpr bool kStartsLowest = false;
  static TRTCORE_INLINE float joined(float a, float b) { return a + b; }
  static TRTCORE_INLINE float result(float total, int pixels) { return total / pixels; }
};

struct Maximum {
  static constexpr bool kStartsLowest = true;
  static TRTCORE_INLINE float joined(float a, float b) { return b > a || b != b ? b : a; }
  static TRTCORE_INLINE float result(float total, int /*pixels*/) { return total; }
};

template <class Type, class Way>
TRTCORE_INLINE void pool_pixels(const GlobalPooling& job) {
  using Elements = Lanes<typename Type::Element, kPoolingLanes>;
  __shared__ float of_warps[kPoolingThreads / kWarp][kWarp * kPoolingLanes];
  const int blocks_in_chunk = ((job.runs - 1) / job.runs_in_block) + 1;
  const long long chunk = blockIdx.x / blocks_in_chunk;
  const long long image = blockIdx.x / blocks_in_chunk / job.chunks;
  const int first = blockIdx.x % blocks_in_chunk * job.runs_in_block;
  const int run = first + (threadIdx.x % job.runs_in_block);
  const int step = kPoolingThreads / job.runs_in_block;
  const Elements* input = static_cast<const Elements*>(job.input) + (image * job.pixels * job.runs) + run;
  float totals[kPoolingLanes];
  Elements absent;
  TRTCORE_UNROLL for (float& total : totals) total = float32::padding(Way::kStartsLowest);
  TRTCORE_UNROLL for (auto& each : absent.at) each = Type::padding(Way::kStartsLowest);
  // Loads that are issued together wait for memory only once.
  constexpr int kAtOnce = 8;
  // The chunks of an image take turns at its pixels.
  const int own = static_cast<int>(chunk - (image * job.chunks)) * kAtOnce * step;
  for (int start = own + (threadIdx.x / job.runs_in_block); start < job.pixels; start += job.chunks * kAtOnce * step) {
    Elements stored[kAtOnce];
    TRTCORE_UNROLL for (int at = 0; at < kAtOnce; ++at) {
      const int pixel = start + (at * step);
      stored[at] = Type::choose(run < job.runs && pixel < job.pixels, input, 1LL * pixel * job.runs, absent);
    }
    TRTCORE_UNROLL for (const Elements& each : stored) {
      TRTCORE_UNROLL for (int lane = 0; lane < kPoolingLanes; ++lane) {
        totals[lane] = Way::joined(totals[lane], Type::widened(each.at[lane]));
      }
    }
  }
  for (int distance = kWarp / 2; distance >= job.runs_in_block; distance /= 2) {
    TRTCORE_UNROLL for (float& total : totals) total = Way::joined(total, __shfl_xor_sync(~0U, total, distance));
  }
  TRTCORE_UNROLL for (int lane = 0; lane < kPoolingLanes; ++lane) {
    of_warps[threadIdx.x / kWarp][(threadIdx.x % kWarp * kPoolingLanes) + lane] = totals[lane];
  }
  __syncthreads();
  if (threadIdx.x >= min(job.runs_in_block, job.runs - first) * kPoolingLanes) return;
  float total = float32::padding(Way::kStartsLowest);
  TRTCORE_UNROLL for (const auto& each : of_warps) total = Way::joined(total, each[threadIdx.x]);
  const long long at = (((chunk * job.runs) + first) * kPoolingLanes) + threadIdx.x;
  if (job.of_chunks != nullptr) {
    job.of_chunks[at] = total;
  } else {
    static_cast<typename Type::Element*>(job.output)[at] = Type::narrowed(Way::result(total, job.pixels));
  }
}

// A block is one warp, for one channel of one image.
template <class Type, class Way>
TRTCORE_INLINE void pool_chunks(const GlobalPooling& job) {
  const long long channels = job.runs * kPoolingLanes;
  const float* parts = job.of_chunks + (blockIdx.x / channels * job.chunks * channels) + (blockIdx.x % channels);
  float total = float32::padding(Way::kStartsLowest);
  for (int chunk = threadIdx.x; chunk < job.chunks; chunk += kWarp) total = Way::joined(total, parts[chunk * channels]);
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    total = Way::joined(total, __shfl_xor_sync(~0U, total, distance));
  }
  if (threadIdx.x > 0) return;
  static_cast<typename Type::Element*>(job.output)[blockIdx.x] = Type::narrowed(Way::result(total, job.pixels));
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
