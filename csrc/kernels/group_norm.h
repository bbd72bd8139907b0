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
// Merges the moments of parts without dividing. It sums distances from the mean of one part, which cancel little.
struct Merger {
  TRTCORE_INLINE explicit Merger(float mean_of_part) : pivot(mean_of_part) {}

  TRTCORE_INLINE void add(const Moments& part) {
    const float gap = part.mean - pivot;
    count += part.count;
    gaps += part.count * gap;
    squares += part.spread + part.count * gap * gap;
  }
  TRTCORE_INLINE Moments merged() const {
    const float gap = gaps / count;
    return {count, pivot + gap, squares - gaps * gap};
  }

  float pivot, count = 0, gaps = 0, squares = 0;
};

// Merges entries 0 to count - 1. Every thread of a warp calls it, and gets the result.
template <class Entry>
TRTCORE_INLINE Moments merged_in_warp(int count, const Entry& entry) {
  Merger all(entry(0).mean);
#pragma unroll 8
  for (int at = threadIdx.x % kWarp; at < count; at += kWarp) all.add(entry(at));
  TRTCORE_UNROLL for (int distance = kWarp / 2; distance > 0; distance /= 2) {
    all.count += __shfl_xor_sync(~0U, all.count, distance);
    all.gaps += __shfl_xor_sync(~0U, all.gaps, distance);
    all.squares += __shfl_xor_sync(~0U, all.squares, distance);
  }
  return all.merged();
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
        count(threadIdx.x < step * width ? (pixels - static_cast<int>(threadIdx.x / width) + step - 1) / step : 0),
        start((static_cast<long long>(image) * norm.pixels + chunk * norm.pixels_in_chunk) * width + threadIdx.x) {}

  TRTCORE_INLINE long long place(int turn) const { return start + static_cast<long long>(turn) * (step * width); }

  int image, chunk, width, step, pixels, count;
  long long start;
};

template <class Type, int kLanes>
TRTCORE_INLINE void find_moments(const GroupNorm& norm) {
  using Elements = Lanes<typename Type::Element, kLanes>;
  using Floats = Lanes<float, kLanes>;
  __shared__ alignas(Floats) float means[kNormThreads * kLanes], spreads[kNormThreads * kLanes];
  const ChunkShare<kLanes> share(norm, blockIdx.x);
  const auto* input = static_cast<const Elements*>(norm.input);
  Floats first{}, sums{}, squares{};
  wait_for_earlier_kernels();
  let_next_kernel_start();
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
  const float inverse = 1.0F / max(share.count, 1);
  TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
    const float gap = sums.at[lane] * inverse;
    first.at[lane] += gap;
    squares.at[lane] -= sums.at[lane] * gap;
  }
  reinterpret_cast<Floats*>(means)[threadIdx.x] = first;
  reinterpret_cast<Floats*>(spreads)[threadIdx.x] = squares;
  __syncthreads();
  // The threads that share a channel have this many pixels, and the first few one more.
  const int least = share.pixels / share.step;
  const int longer = share.pixels % share.step;
  for (int channel = threadIdx.x; channel < norm.channels; channel += kNormThreads) {
    Merger all(means[channel]);
#pragma unroll 4
    for (int row = 0; row < min(share.step, share.pixels); ++row) {
      const int at = row * norm.channels + channel;
      all.add({static_cast<float>(least + (row < longer)), means[at], spreads[at]});
    }
    const Moments own = all.merged();
    means[channel] = own.mean;
    spreads[channel] = own.spread;
  }
  __syncthreads();
  const int size = norm.channels / norm.groups;
  for (int group = threadIdx.x / kWarp; group < norm.groups; group += kNormThreads / kWarp) {
    const Moments all = merged_in_warp(size, [&](int within) {
      return Moments{static_cast<float>(share.pixels), means[group * size + within], spreads[group * size + within]};
    });
    if (threadIdx.x % kWarp == 0) norm.moments[(share.image * norm.groups + group) * norm.chunks + share.chunk] = all;
  }
}

// A block is one warp, for one group of one image.
TRTCORE_INLINE void find_scales(const GroupNorm& norm) {
  let_next_kernel_start();
  wait_for_earlier_kernels();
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
  wait_for_earlier_kernels();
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
