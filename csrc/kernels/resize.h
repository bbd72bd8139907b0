// The kernel for resizing images with their channels last, by bilinear interpolation.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

namespace trtcore::kernels {

// One spatial axis. Result `n` samples the input at `start + n * step`.
struct ResizedAxis {
  TRTCORE_INLINE constexpr ResizedAxis(int from, int to, bool aligns_corners)
      : length(from),
        results(to),
        step(aligns_corners ? static_cast<float>(from - 1) / static_cast<float>(to > 1 ? to - 1 : 1)
                            : static_cast<float>(from) / static_cast<float>(to)),
        start(aligns_corners ? 0 : (step - 1) / 2) {}

  int length;
  int results;
  float step;
  float start;
};

// The two elements between which a result lies.
struct Neighbours {
  TRTCORE_INLINE Neighbours(const ResizedAxis& axis, unsigned result)
      : place(fmaxf(fmaf(static_cast<float>(result), axis.step, axis.start), 0)),
        first(place < static_cast<float>(axis.length) ? static_cast<int>(place) : axis.length - 1),
        second(first + 1 < axis.length ? first + 1 : first) {}

  TRTCORE_INLINE float between(float a, float b) const {
    const float share = place - static_cast<float>(first);
    return ((1 - share) * a) + (share * b);
  }

  float place;
  int first;
  int second;
};

// The work of one thread: `kRuns` runs that follow each other in a row of the result, each of `kLanes` channels.
template <class Type, int kLanes, int kRuns>
TRTCORE_INLINE void resize(const ResizedAxis& rows, const ResizedAxis& columns, int channels, const void* input,
                           void* output, unsigned thread) {
  using Elements = Lanes<typename Type::Element, kLanes>;
  const int groups = channels / kLanes;
  const unsigned threads_in_row = columns.results * groups / kRuns;
  const Neighbours y(rows, thread / threads_in_row % rows.results);
  const long long image = thread / threads_in_row / rows.results;
  const auto line = [&](int row) {
    return static_cast<const Elements*>(input) + (((image * rows.length) + row) * columns.length * groups);
  };
  Lanes<typename Type::Element, kLanes * kRuns> results;
  TRTCORE_UNROLL for (int at = 0; at < kRuns; ++at) {
    const unsigned run = (thread % threads_in_row * kRuns) + at;
    const Neighbours x(columns, run / groups);
    const auto pair_in = [&](int row) {
      const Elements* own = line(row) + (run % groups);
      const int first = x.first * groups;
      const int second = x.second * groups;
      return Lanes<Elements, 2>{own[first], own[second]};
    };
    const auto above = pair_in(y.first);
    const auto below = pair_in(y.second);
    TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
      const auto across = [&](const Lanes<Elements, 2>& pair) {
        return x.between(Type::widened(pair.at[0].at[lane]), Type::widened(pair.at[1].at[lane]));
      };
      results.at[(at * kLanes) + lane] = Type::narrowed(y.between(across(above), across(below)));
    }
  }
  static_cast<decltype(results)*>(output)[thread] = results;
}

}  // namespace trtcore::kernels
