// The kernels for a group norm of images with their channels last. The first finds the moments of each group in chunks
// of pixels, the second merges those into a scale and a shift for each channel, and the third applies them.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

namespace trtcore::kernels {

inline constexpr int kNormThreads = 512;

struct Moments {
  float count;
  float mean;
  // The sum of the squared distances from the mean. Sums of plain squares would cancel where the mean is large.
  float spread;
};

struct GroupNorm {
  const void* input;
  // Either may be null.
  const float* weight;
  const float* bias;
  void* output;
  // (batch, groups, chunks)
  Moments* moments;
  // Each is (batch, channels).
  float* scales;
  float* shifts;
  int pixels;
  int channels;
  int groups;
  int chunks;
  int pixels_in_chunk;
  float epsilon;
};

#ifdef __CUDACC__
TRTCORE_INLINE Moments merged(const Moments& a, const Moments& b) {
  const float count = a.count + b.count;
  const float share = count > 0 ? b.count / count : 0;
  const float gap = b.mean - a.mean;
  return {count, a.mean + gap * share, a.spread + b.spread + gap * (gap * (a.count * share))};
}

// Merges entries 0 to count - 1. Every thread of a warp calls it, and gets the result.
template <class Entry>
TRTCORE_INLINE Moments merged_in_warp(int count, const Entry& entry) {
  Moments all{};
#pragma unroll 4
  for (int at = threadIdx.x % kWarp; at < count; at += kWarp) all = merged(all, entry(at));
  for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    const auto next = [&](float own) { return __shfl_down_sync(~0U, own, distance); };
    all = merged(all, {next(all.count), next(all.mean), next(all.spread)});
  }
  return {__shfl_sync(~0U, all.count, 0), __shfl_sync(~0U, all.mean, 0), __shfl_sync(~0U, all.spread, 0)};
}

// A block has one chunk of one image. A thread has `kLanes` channels of every `step`th pixel.
template <int kLanes>
struct ChunkShare {
  TRTCORE_INLINE ChunkShare(const GroupNorm& norm, unsigned block)
      : image(block / norm.chunks),
        chunk(block % norm.chunks),
        width(norm.channels / kLanes),
        step(kNormThreads / width),
        pixels(min(norm.pixels_in_chunk, norm.pixels - chunk * norm.pixels_in_chunk)),
        count(count_from(threadIdx.x / width)),
        start((static_cast<long long>(image) * norm.pixels + chunk * norm.pixels_in_chunk) * width + threadIdx.x) {}

  TRTCORE_INLINE int count_from(int first) const { return first < step ? (pixels - first + step - 1) / step : 0; }
  TRTCORE_INLINE long long place(int turn) const { return start + static_cast<long long>(turn) * (step * width); }

  int image, chunk, width, step, pixels, count;
  long long start;
};

template <class Type, int kLanes>
TRTCORE_INLINE void find_moments(const GroupNorm& norm) {
  using Elements = Lanes<typename Type::Element, kLanes>;
  __shared__ Lanes<float, kLanes> means[kNormThreads], spreads[kNormThreads];
  const ChunkShare<kLanes> share(norm, blockIdx.x);
  const Elements* __restrict__ input = static_cast<const Elements*>(norm.input);
  Lanes<float, kLanes> first{}, sums{}, squares{};
  if (share.count > 0) {
    const Elements stored = input[share.start];
    TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) first.at[lane] = Type::widened(stored.at[lane]);
  }
#pragma unroll 4
  for (int turn = 0; turn < share.count; ++turn) {
    const Elements stored = input[share.place(turn)];
    TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const float gap = Type::widened(stored.at[lane]) - first.at[lane];
      sums.at[lane] += gap;
      squares.at[lane] += gap * gap;
    }
  }
  TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    const float gap = sums.at[lane] / max(share.count, 1);
    first.at[lane] += gap;
    squares.at[lane] -= sums.at[lane] * gap;
  }
  means[threadIdx.x] = first;
  spreads[threadIdx.x] = squares;
  __syncthreads();
  const int size = norm.channels / norm.groups;
  for (int group = threadIdx.x / kWarp; group < norm.groups; group += kNormThreads / kWarp) {
    const Moments all = merged_in_warp(min(share.step, share.pixels) * size, [&](int entry) {
      const int at = entry / size * norm.channels + group * size + entry % size;
      return Moments{static_cast<float>(share.count_from(entry / size)), means[at / kLanes].at[at % kLanes],
                     spreads[at / kLanes].at[at % kLanes]};
    });
    if (threadIdx.x % kWarp == 0) norm.moments[(share.image * norm.groups + group) * norm.chunks + share.chunk] = all;
  }
}

// A block is one warp, for one group of one image.
TRTCORE_INLINE void find_scales(const GroupNorm& norm) {
  const Moments* chunks = norm.moments + blockIdx.x * norm.chunks;
  const Moments all = merged_in_warp(norm.chunks, [&](int chunk) { return chunks[chunk]; });
  const float inverse = rsqrtf((all.spread < 0 ? 0 : all.spread) / all.count + norm.epsilon);
  const int size = norm.channels / norm.groups;
  for (int within = threadIdx.x; within < size; within += kWarp) {
    const int at = blockIdx.x * size + within;
    const float scale = inverse * (norm.weight != nullptr ? norm.weight[at % norm.channels] : 1);
    norm.scales[at] = scale;
    norm.shifts[at] = (norm.bias != nullptr ? norm.bias[at % norm.channels] : 0) - all.mean * scale;
  }
}

// It goes backwards, since the pixels that were read last are still in the cache.
template <class Type, int kLanes>
TRTCORE_INLINE void apply_scales(const GroupNorm& norm, Activation activation) {
  using Elements = Lanes<typename Type::Element, kLanes>;
  using Floats = Lanes<float, kLanes>;
  constexpr int kAtOnce = 4;
  const ChunkShare<kLanes> share(norm, gridDim.x - 1 - blockIdx.x);
  const int own = share.image * share.width + threadIdx.x % share.width;
  const Floats scale = reinterpret_cast<const Floats*>(norm.scales)[own];
  const Floats shift = reinterpret_cast<const Floats*>(norm.shifts)[own];
  for (int last = share.count - 1; last >= 0; last -= kAtOnce) {
    Elements stored[kAtOnce];
    TRTCORE_UNROLL for (int back = 0; back < kAtOnce; ++back) {
      stored[back] = static_cast<const Elements*>(norm.input)[share.place(max(last - back, 0))];
    }
    TRTCORE_UNROLL for (int back = 0; back < kAtOnce; ++back) {
      TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        const float x = Type::widened(stored[back].at[lane]) * scale.at[lane] + shift.at[lane];
        stored[back].at[lane] = Type::narrowed(activated<Type>(x, activation));
      }
      if (back <= last) static_cast<Elements*>(norm.output)[share.place(last - back)] = stored[back];
    }
  }
}
#endif

}  // namespace trtcore::kernels
