// A linear layer in int8 or float8 on Hopper, as two kernels. The first rounds each row of the input. The second
// multiplies, and applies the scales, the bias and the activation before it writes anything.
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

// A block computes tiles of the result. Two groups of warps each take half of a tile's rows, and one more warp has the
// copy engine fill a ring of stages in shared memory. A stage holds a slice of the terms.
inline constexpr int kGroupThreads = 128;
inline constexpr int kProductThreads = (2 * kGroupThreads) + kWarp;
inline constexpr int kGroupRows = 64;
inline constexpr int kTileRows = 2 * kGroupRows;
// A tile of this width fits one group's registers. The groups then take turns, and one multiplies while the other
// writes.
inline constexpr int kNarrowTile = 128;
// The width of everything that the copy engine moves, which it swizzles so that no two rows share a bank.
inline constexpr int kLineBytes = 128;
inline constexpr int kSwizzleBytes = 8 * kLineBytes;
inline constexpr int kSharedBytes = 227 * 1024;

// CUtensorMap, which describes a matrix to the copy engine.
struct alignas(64) MatrixMap {
  unsigned char opaque[128];
};

struct Product {
  MatrixMap elements, weights, result;
  const float* steps;
  const float* scales;
  // It may be null.
  const float* bias;
  int rows, columns, terms;
};

#if __CUDA_ARCH__ == 900
// Both kernels may start before the one ahead of them has ended, and touch no tensor until this returns.
TRTCORE_INLINE void wait_for_earlier_kernels() { asm volatile("griddepcontrol.wait;" ::: "memory"); }

struct int8 {
  using Sum = int;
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
  static TRTCORE_INLINE void hold(Sum& sum) { asm volatile("" : "+r"(sum)::"memory"); }
};

struct float8_e4m3fn {
  using Sum = float;
  static constexpr float kLargest = 448;
  static TRTCORE_INLINE unsigned packed(const float* x) {
    unsigned word;
    asm("{ .reg .b16 a, b; cvt.rn.satfinite.e4m3x2.f32 a, %2, %1; cvt.rn.satfinite.e4m3x2.f32 b, %4, %3;"
        "mov.b32 %0, {a, b}; }"
        : "=r"(word)
        : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
    return word;
  }
  static TRTCORE_INLINE void hold(Sum& sum) { asm volatile("" : "+f"(sum)::"memory"); }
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
  asm volatile("griddepcontrol.launch_dependents;");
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

TRTCORE_INLINE unsigned address_of(const void* shared) {
  return static_cast<unsigned>(__cvta_generic_to_shared(shared));
}

struct Barrier {
  TRTCORE_INLINE void start(int count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address_of(this)), "r"(count) : "memory");
  }
  TRTCORE_INLINE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address_of(this)) : "memory");
  }
  TRTCORE_INLINE void arrive_and_expect(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address_of(this)), "r"(bytes)
                 : "memory");
  }
  TRTCORE_INLINE void wait(unsigned parity) {
    asm volatile(
        "{ .reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1; @!done bra again; }" ::"r"(
            address_of(this)),
        "r"(parity)
        : "memory");
  }

  unsigned long long state;
};

// The copy engine reads zeros past the edges of a matrix, and writes nothing there.
TRTCORE_INLINE void load_box(void* box, const MatrixMap& map, int row, int column, Barrier& loaded) {
  asm volatile(
      "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3}], [%4];" ::"r"(
          address_of(box)),
      "l"(&map), "r"(column), "r"(row), "r"(address_of(&loaded))
      : "memory");
}

TRTCORE_INLINE void store_box(const void* box, const MatrixMap& map, int row, int column) {
  asm volatile("cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%1, {%2, %3}], [%0];" ::"r"(address_of(box)),
               "l"(&map), "r"(column), "r"(row)
               : "memory");
}

// Describes swizzled lines to the tensor cores.
TRTCORE_INLINE unsigned long long operand_at(const void* lines) {
  return (1ULL << 62) | (static_cast<unsigned long long>(kSwizzleBytes / 16) << 32) | (1 << 16) |
         ((address_of(lines) & 0x3ffff) / 16);
}

// A piece of the result on its way out, as pairs of elements.
using Box = unsigned[kGroupRows][kLineBytes / 4];
inline constexpr int kBoxColumns = kLineBytes / 2;

// What two neighbouring columns get after the product.
struct alignas(16) Pair {
  float scales[2], bias[2];
};

template <int kColumns>
struct Tiles {
  static constexpr bool kTakeTurns = kColumns == kNarrowTile;
  // The halves of a tile that one group computes, and the boxes in each.
  static constexpr int kHalves = kTakeTurns ? 2 : 1;
  static constexpr int kBoxes = kColumns / kBoxColumns;
  struct Stage {
    char elements[2][kGroupRows][kLineBytes];
    char weights[kColumns][kLineBytes];
  };
  struct alignas(kSwizzleBytes) Output {
    Box boxes[kHalves][kBoxes];
    Pair pairs[kColumns / 2];
  };
  // Aligning the whole and holding the barriers each take up to one swizzle's bytes.
  static constexpr int kStages = (kSharedBytes - (2 * kSwizzleBytes) - (2 * sizeof(Output))) / sizeof(Stage);

  // A place in the ring.
  struct Cursor {
    TRTCORE_INLINE void advance() {
      if (++stage == kStages) stage = 0, lap ^= 1;
    }
    int stage = 0;
    unsigned lap = 0;
  };

  Stage stages[kStages];
  Output outputs[2];
  Barrier filled[kStages], emptied[kStages];
};

template <class Type, Activation kActivation>
TRTCORE_INLINE float finished(float sum, float step, float scale, float bias) {
  const float x = fmaf(sum * step, scale, bias);
  if constexpr (kActivation != Activation::Gelu) return activated<Type>(x, kActivation);
  float tanh;
  asm("tanh.approx.f32 %0, %1;" : "=f"(tanh) : "f"(x * fmaf(x * x, 0.0356774081F, 0.7978845608F)));
  return fmaf(x / 2, tanh, x / 2);
}

// Finishes a thread's sums. `pairs` begins with that of its first columns.
template <class Type, class Narrow, Activation kActivation, int kSums>
TRTCORE_INLINE void write_boxes(typename Narrow::Sum (&sums)[kSums], const float* steps, const Pair* pairs, Box* boxes,
                                int row) {
  // The compiler does not know that the sums have changed until now.
  TRTCORE_UNROLL for (auto& sum : sums) Narrow::hold(sum);
  TRTCORE_UNROLL for (int run = 0; run < kSums / 4; ++run) {
    const Pair pair = pairs[4 * run];
    TRTCORE_UNROLL for (int line = 0; line < 2; ++line) {
      const auto result = [&](int side) {
        return finished<Type, kActivation>(sums[(4 * run) + (2 * line) + side], steps[line], pair.scales[side],
                                           pair.bias[side]);
      };
      boxes[run / 8][row + (8 * line)][(4 * (run % 8 ^ row % 8)) + (threadIdx.x % 4)] =
          Type::paired(result(0), result(1));
    }
  }
}

// `multiply` is the instruction that multiplies 32 terms of 64 rows and all columns, and adds to the sums if asked.
template <class Type, class Narrow, int kColumns, Activation kActivation, class Multiply>
TRTCORE_INLINE void multiply_tiles(const Product& job, const Multiply& multiply) {
  using Memory = Tiles<kColumns>;
  extern __shared__ char unaligned[];
  auto& memory = *reinterpret_cast<Memory*>(unaligned + (-address_of(unaligned) % kSwizzleBytes));
  const int group = __shfl_sync(~0U, threadIdx.x / kGroupThreads, 0);
  const int thread = threadIdx.x % kGroupThreads;
  if (threadIdx.x < Memory::kStages) {
    memory.filled[threadIdx.x].start(1);
    memory.emptied[threadIdx.x].start(2 / Memory::kHalves * kGroupThreads / kWarp);
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
  }
  __syncthreads();
  wait_for_earlier_kernels();
  const int across = ((job.columns - 1) / kColumns) + 1;
  const int tiles = across * (((job.rows - 1) / kTileRows) + 1);
  typename Memory::Cursor at;

  if (group == 2) {
    for (int tile = blockIdx.x; tile < tiles && thread == 0; tile += gridDim.x) {
      for (int term = 0; term < job.terms; term += kLineBytes, at.advance()) {
        auto& stage = memory.stages[at.stage];
        memory.emptied[at.stage].wait(at.lap ^ 1);
        memory.filled[at.stage].arrive_and_expect(sizeof(stage));
        load_box(stage.elements, job.elements, tile / across * kTileRows, term, memory.filled[at.stage]);
        load_box(stage.weights, job.weights, tile % across * kColumns, term, memory.filled[at.stage]);
      }
    }
    return;
  }

  constexpr int kHalves = Memory::kHalves;
  auto& output = memory.outputs[group];
  const auto meet = [&] { asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kGroupThreads) : "memory"); };
  const auto wait_for_turn = [&] {
    asm volatile("bar.sync %0, %1;" ::"r"(3 + group), "n"(2 * kGroupThreads) : "memory");
  };
  const auto pass_turn = [&] {
    asm volatile("bar.arrive %0, %1;" ::"r"(4 - group), "n"(2 * kGroupThreads) : "memory");
  };
  const auto wait_for_stores = [] { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); };
  // A thread has two neighbouring sums out of every 8 columns, in this row and in the eighth after it.
  const int row = (thread / kWarp * 16) + (thread % kWarp / 4);
  const int first_half = Memory::kTakeTurns ? 0 : group;
  for (int tile = blockIdx.x + (Memory::kTakeTurns ? group * gridDim.x : 0); tile < tiles;
       tile += kHalves * gridDim.x) {
    const int top = (tile / across * kTileRows) + (first_half * kGroupRows);
    const int left = tile % across * kColumns;
    // These loads have the whole product's time to arrive.
    float steps[kHalves][2];
    TRTCORE_UNROLL for (int line = 0; line < 2 * kHalves; ++line) {
      steps[line / 2][line % 2] = job.steps[min(top + (line / 2 * kGroupRows) + row + (line % 2 * 8), job.rows - 1)];
    }
    const int column = min(left + (2 * thread), job.columns - 2);
    const Pair pair{{job.scales[column], job.scales[column + 1]},
                    {job.bias ? job.bias[column] : 0, job.bias ? job.bias[column + 1] : 0}};
    if (Memory::kTakeTurns && tile >= gridDim.x) {
      for (int term = 0; term < job.terms; term += kLineBytes) at.advance();
      wait_for_turn();
    }

    typename Narrow::Sum sums[kHalves][kColumns / 2];
    int previous = 0;
    for (int term = 0; term < job.terms; term += kLineBytes, at.advance()) {
      const auto& stage = memory.stages[at.stage];
      memory.filled[at.stage].wait(at.lap);
      asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
      TRTCORE_UNROLL for (int offset = 0; offset < kLineBytes; offset += 32) {
        TRTCORE_UNROLL for (int half = 0; half < kHalves; ++half) {
          multiply(sums[half], operand_at(stage.elements[first_half + half]) + (offset / 16),
                   operand_at(stage.weights) + (offset / 16), term + offset);
        }
      }
      asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 1;" ::: "memory");
      if (term > 0 && thread % kWarp == 0) memory.emptied[previous].arrive();
      previous = at.stage;
    }
    if (Memory::kTakeTurns && tile + gridDim.x < tiles) pass_turn();
    if (thread < kColumns / 2) output.pairs[thread] = pair;
    if (thread == 0) wait_for_stores();
    meet();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    if (thread % kWarp == 0) memory.emptied[previous].arrive();

    TRTCORE_UNROLL for (int half = 0; half < kHalves; ++half) {
      write_boxes<Type, Narrow, kActivation>(sums[half], steps[half], output.pairs + (thread % 4), output.boxes[half],
                                             row);
    }
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    meet();
    if (thread > 0) continue;
    TRTCORE_UNROLL for (int box = 0; box < kHalves * Memory::kBoxes; ++box) {
      const int half = box / Memory::kBoxes;
      store_box(output.boxes[half][box % Memory::kBoxes], job.result, top + (half * kGroupRows),
                left + (box % Memory::kBoxes * kBoxColumns));
    }
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  if (thread == 0) wait_for_stores();
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
