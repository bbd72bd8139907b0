// The kernel for depthwise convolutions and max pooling, on images with their channels last.
#pragma once

#ifndef __CUDACC__
#include "kernels/elements.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

// One spatial axis. A thread computes `tile` neighbouring results along it, so that it reads each element once.
struct WindowAxis {
  int length;
  int results;
  int size;
  int stride;
  int padding;
  int tile;
};

struct Window {
  WindowAxis rows;
  WindowAxis columns;
  int channels;
  // Whether it takes the maximum, and not a weighted sum.
  bool pools;
  Activation activation;
};

inline constexpr int kLargestTile = 8;
inline constexpr int kLargestSpan = 32;

// The work of one thread: a tile of results, for `kLanes` channels of one image. The weights are (rows, columns,
// channels), and the bias may be null.
template <class Type, int kLanes>
class Tile {
 public:
  using Elements = Lanes<typename Type::Element, kLanes>;
  using Floats = Lanes<float, kLanes>;

  TRTCORE_INLINE Tile(const Window& window, unsigned thread)
      : rows_(window.rows),
        columns_(window.columns),
        groups_(window.channels / kLanes),
        pools_(window.pools),
        activation_(window.activation),
        group_(static_cast<int>(thread % groups_)),
        column_(static_cast<int>(thread / groups_ % tiles(columns_)) * columns_.tile),
        row_(static_cast<int>(thread / groups_ / tiles(columns_) % tiles(rows_)) * rows_.tile),
        image_(thread / groups_ / tiles(columns_) / tiles(rows_)) {}

  TRTCORE_INLINE void compute(const Elements* input, const Floats* weights, const Floats* bias,
                              Elements* output) const {
    Floats totals[kLargestTile][kLargestTile];
    const Floats start = bias != nullptr ? bias[group_] : outside();
    TRTCORE_UNROLL for (int row = 0; row < rows_.tile; ++row) {
      TRTCORE_UNROLL for (int column = 0; column < columns_.tile; ++column) totals[row][column] = start;
    }
    TRTCORE_UNROLL for (int line = 0; line < span(rows_); ++line) {
      Floats elements[kLargestSpan];
      read(input, line, elements);
      TRTCORE_UNROLL for (int row = 0; row < rows_.tile; ++row) {
        const int within = line - (row * rows_.stride);
        if (within >= 0 && within < rows_.size) accumulate(elements, weights, within, totals[row]);
      }
    }
    TRTCORE_UNROLL for (int row = 0; row < rows_.tile; ++row) write(totals[row], row_ + row, output);
  }

 private:
  static TRTCORE_INLINE unsigned tiles(const WindowAxis& axis) { return (axis.results + axis.tile - 1) / axis.tile; }
  static TRTCORE_INLINE int span(const WindowAxis& axis) { return ((axis.tile - 1) * axis.stride) + axis.size; }
  static TRTCORE_INLINE bool is_inside(int place, int length) { return place >= 0 && place < length; }

  // What the padding holds.
  TRTCORE_INLINE Floats outside() const {
    Floats filled;
    TRTCORE_UNROLL for (float& each : filled.at) each = pools_ ? -Type::infinity() : 0;
    return filled;
  }

  TRTCORE_INLINE void read(const Elements* input, int line, Floats* elements) const {
    const int row = (row_ * rows_.stride) - rows_.padding + line;
    const int first = (column_ * columns_.stride) - columns_.padding;
    const long long start = (((image_ * rows_.length + row) * columns_.length + first) * groups_) + group_;
    Elements padding;
    TRTCORE_UNROLL for (auto& each : padding.at) each = Type::padding(pools_);
    TRTCORE_UNROLL for (int at = 0; at < span(columns_); ++at) {
      const int step = at * groups_;
      const bool is_stored = is_inside(row, rows_.length) && is_inside(first + at, columns_.length);
      const Elements stored = Type::choose(is_stored, input, start + step, padding);
      TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) elements[at].at[lane] = Type::widened(stored.at[lane]);
    }
  }

  TRTCORE_INLINE void accumulate(const Floats* elements, const Floats* weights, int row, Floats* totals) const {
    const bool sums = !pools_;
    TRTCORE_UNROLL for (int within = 0; within < columns_.size; ++within) {
      const Floats weight = sums ? weights[((row * columns_.size + within) * groups_) + group_] : Floats{};
      TRTCORE_UNROLL for (int column = 0; column < columns_.tile; ++column) {
        TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
          const float x = elements[(column * columns_.stride) + within].at[lane];
          float& total = totals[column].at[lane];
          total = sums ? total + (x * weight.at[lane]) : Type::maximum(total, x);
        }
      }
    }
  }

  TRTCORE_INLINE void write(const Floats* totals, int row, Elements* output) const {
    const long long start = (((image_ * rows_.results + row) * columns_.results + column_) * groups_) + group_;
    TRTCORE_UNROLL for (int column = 0; column < columns_.tile; ++column) {
      Elements stored;
      TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) {
        stored.at[lane] = Type::narrowed(activated<Type>(totals[column].at[lane], activation_));
      }
      const int step = column * groups_;
      if (row < rows_.results && column_ + column < columns_.results) output[start + step] = stored;
    }
  }

  WindowAxis rows_;
  WindowAxis columns_;
  int groups_;
  bool pools_;
  Activation activation_;
  // Where the tile begins in the result.
  int group_;
  int column_;
  int row_;
  long long image_;
};

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
