// What trtcore's kernels share. The library holds the text of this folder, and compiles it for the GPU in use. Most of
// it also runs on a CPU. So it includes nothing from elsewhere, but for the arithmetic that CUDA has built in.
#pragma once

#ifdef __CUDACC__
#define TRTCORE_INLINE __device__ __forceinline__
#define TRTCORE_UNROLL _Pragma("unroll")
#else
#include <cmath>
#define TRTCORE_INLINE inline
#define TRTCORE_UNROLL
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

inline constexpr int kWarp = 32;

// The two forms of GELU are only exact enough for a half result.
enum class Activation : unsigned char { None, Relu, Relu6, Silu, Hardswish, TanhGelu, Gelu };

// x * (1 + tanh(x * this)) / 2 is within 0.1% of the exact GELU above -5, which is the spacing of float16. Past the
// largest square, the tanh is 1 or -1.
inline constexpr int kLargestSquareOfGelu = 36;
template <class Number>
TRTCORE_INLINE Number gelu_factor(const Number& square) {
  const Number highest = (((square * 1.787491e-07F) + -3.298299e-06F) * square) + -3.830093e-04F;
  return (((highest * square) + 3.73658e-02F) * square) + 7.969689e-01F;
}

// Neighbouring channels, which a thread moves at once.
template <class T, int kLanes>
struct alignas(sizeof(T) * kLanes > 16 ? 16 : sizeof(T) * kLanes) Lanes {
  T at[kLanes];
};

// Each keeps a NaN.
template <class Type>
TRTCORE_INLINE float activated(float x, Activation activation) {
  const auto within = [](float value, float high) { return value < 0 ? 0 : (value > high ? high : value); };  // NOLINT
  const auto gelu = [&](float factor) { return fmaf(x / 2, Type::tanh(x * factor), x / 2); };
  switch (activation) {
    case Activation::Relu:
      return x < 0 ? 0 : x;
    case Activation::Relu6:
      return within(x, 6);
    case Activation::Silu:
      return x * Type::sigmoid(x);
    case Activation::Hardswish:
      return x * within(x + 3, 6) * (1.0F / 6);
    case Activation::TanhGelu:
      return gelu(fmaf(x * x, 0.0356774081F, 0.7978845608F));
    case Activation::Gelu:
      return gelu(gelu_factor(fminf(x * x, kLargestSquareOfGelu)));
    default:
      return x;
  }
}

// A type converts between its `Element` and float. ops/kernel_support.h has those for a CPU.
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
  static TRTCORE_INLINE float tanh(float x) {
    asm("tanh.approx.f32 %0, %0;" : "+f"(x));
    return x;
  }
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
  static TRTCORE_INLINE unsigned paired(float first, float second) {
    unsigned word;
    asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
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
  static TRTCORE_INLINE unsigned paired(float first, float second) {
    unsigned word;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(word) : "f"(first), "f"(second));
    return word;
  }
};

// A kernel that may start before the one ahead of it has ended touches no tensor until this returns.
TRTCORE_INLINE void wait_for_earlier_kernels() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Only for a kernel that another of trtcore's follows, since TensorRT's do not always wait.
TRTCORE_INLINE void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#if __CUDA_ARCH__ >= 800
// A warp multiplies 16 terms of 16 rows and 8 columns.
#define TRTCORE_ADD_PRODUCT(type)                                  \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type       \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "               \
      "{%0,%1,%2,%3};"                                             \
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3]) \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]))
TRTCORE_INLINE void add_product(float16, float* sums, const unsigned* a, const unsigned* b) {
  TRTCORE_ADD_PRODUCT("f16");
}
TRTCORE_INLINE void add_product(bfloat16, float* sums, const unsigned* a, const unsigned* b) {
  TRTCORE_ADD_PRODUCT("bf16");
}
#endif
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
