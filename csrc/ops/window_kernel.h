// The kernel for depthwise convolutions and max pooling, on images with their channels last. The library holds this
// text and compiles it for the GPU and the shapes in use, and runs the same code on a CPU. So it includes nothing.
#pragma once

#ifdef __CUDACC__
#define TRTCORE_INLINE __device__ __forceinline__
#define TRTCORE_UNROLL _Pragma("unroll")
#else
#define TRTCORE_INLINE inline
#define TRTCORE_UNROLL
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::ops {

enum class Combination : unsigned char { Maximum, Sum, SumRelu, SumRelu6, SumSilu, SumHardswish };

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
  Combination combination;
};

inline constexpr int kLargestTile = 8;
inline constexpr int kLargestSpan = 32;

// Neighbouring channels, which a thread moves at once.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes > 16 ? 16 : sizeof(T) * kLanes) Lanes {
  T at[kLanes];
};

// Each keeps a NaN.
template <class Type>
TRTCORE_INLINE float activated(float x, Combination combination) {
  const auto within = [](float value, float high) { return value < 0 ? 0 : (value > high ? high : value); };  // NOLINT
  switch (combination) {
    case Combination::SumRelu:
      return x < 0 ? 0 : x;
    case Combination::SumRelu6:
      return within(x, 6);
    case Combination::SumSilu:
      return x * Type::sigmoid(x);
    case Combination::SumHardswish:
      return x * within(x + 3, 6) * (1.0F / 6);
    default:
      return x;
  }
}

// The work of one thread: a tile of results, for `kLanes` channels of one image. The weights are (rows, columns,
// channels), and the bias may be null. `Type` converts between its `Element` and float.
template <class Type, int kLanes>
class Tile {
 public:
  using Elements = Lanes<typename Type::Element, kLanes>;
  using Floats = Lanes<float, kLanes>;

  TRTCORE_INLINE Tile(const Window& window, unsigned thread)
      : rows_(window.rows),
        columns_(window.columns),
        groups_(window.channels / kLanes),
        combination_(window.combination),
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
    TRTCORE_UNROLL for (float& each : filled.at) each = combination_ == Combination::Maximum ? -Type::infinity() : 0;
    return filled;
  }

  TRTCORE_INLINE void read(const Elements* input, int line, Floats* elements) const {
    const int row = (row_ * rows_.stride) - rows_.padding + line;
    const int first = (column_ * columns_.stride) - columns_.padding;
    const long long start = (((image_ * rows_.length + row) * columns_.length + first) * groups_) + group_;
    Elements padding;
    TRTCORE_UNROLL for (auto& each : padding.at) each = Type::padding(combination_ == Combination::Maximum);
    TRTCORE_UNROLL for (int at = 0; at < span(columns_); ++at) {
      const int step = at * groups_;
      const bool is_stored = is_inside(row, rows_.length) && is_inside(first + at, columns_.length);
      const Elements stored = Type::choose(is_stored, input, start + step, padding);
      TRTCORE_UNROLL for (int lane = 0; lane < kLanes; ++lane) elements[at].at[lane] = Type::widened(stored.at[lane]);
    }
  }

  TRTCORE_INLINE void accumulate(const Floats* elements, const Floats* weights, int row, Floats* totals) const {
    const bool sums = combination_ != Combination::Maximum;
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
        stored.at[lane] = Type::narrowed(activated<Type>(totals[column].at[lane], combination_));
      }
      const int step = column * groups_;
      if (row < rows_.results && column_ + column < columns_.results) output[start + step] = stored;
    }
  }

  WindowAxis rows_;
  WindowAxis columns_;
  int groups_;
  Combination combination_;
  // Where the tile begins in the result.
  int group_;
  int column_;
  int row_;
  long long image_;
};

#ifdef __CUDACC__
struct Arithmetic {
  // Whole words are chosen, so that the load needs no branch and its halves are taken apart for free.
  template <class T>
  static TRTCORE_INLINE T choose(bool reads, const T* from, long long at, T otherwise) {
    if constexpr (sizeof(T) < sizeof(unsigned)) {
      return reads ? from[at] : otherwise;
    } else {
      using Words = Lanes<unsigned, sizeof(T) / sizeof(unsigned)>;
      Words words;
      memcpy(&words, &otherwise, sizeof(T));
      if constexpr (sizeof(T) == sizeof(unsigned)) {
        asm("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p ld.global.nc.b32 %0, [%1]; }"
            : "+r"(words.at[0])
            : "l"(from + at), "r"(static_cast<unsigned>(reads)));
      } else if (reads) {
        words = reinterpret_cast<const Words*>(from)[at];
      }
      TRTCORE_UNROLL for (unsigned& word : words.at) asm("" : "+r"(word));
      memcpy(&otherwise, &words, sizeof(T));
      return otherwise;
    }
  }
  static TRTCORE_INLINE float infinity() { return __int_as_float(0x7f800000); }
  static TRTCORE_INLINE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }
  static TRTCORE_INLINE float maximum(float a, float b) {
#if __CUDA_ARCH__ >= 800
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
    return a;
#else
    return b > a || b != b ? b : a;
#endif
  }
};

struct float32 : Arithmetic {
  using Element = float;
  static TRTCORE_INLINE Element padding(bool lowest) { return lowest ? -infinity() : 0; }
  static TRTCORE_INLINE float widened(Element x) { return x; }
  static TRTCORE_INLINE Element narrowed(float x) { return x; }
};

struct float16 : Arithmetic {
  using Element = unsigned short;
  static TRTCORE_INLINE Element padding(bool lowest) { return lowest ? 0xfc00 : 0; }
  static TRTCORE_INLINE float widened(Element x) {
    float wide;
    asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x));
    return wide;
  }
  static TRTCORE_INLINE Element narrowed(float x) {
    Element narrow;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
    return narrow;
  }
};

struct bfloat16 : Arithmetic {
  using Element = unsigned short;
  static TRTCORE_INLINE Element padding(bool lowest) { return lowest ? 0xff80 : 0; }
  static TRTCORE_INLINE float widened(Element x) { return __uint_as_float(static_cast<unsigned>(x) << 16); }
  static TRTCORE_INLINE Element narrowed(float x) {
    Element narrow;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(narrow) : "f"(x));
    return narrow;
  }
};
#endif

}  // namespace trtcore::ops
// NOLINTEND(*-avoid-c-arrays)
