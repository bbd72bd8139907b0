// A product of two matrices of 8 or 16 bits on Hopper. It applies scales, a bias, a residual and an activation to its
// sums before it writes anything.
#pragma once

#ifndef __CUDACC__
#include "kernels/hopper.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

// A block computes tiles of the result. Two groups of warps multiply, and a third has the copy engine fill a ring of
// stages in shared memory. A stage holds a slice of the terms.
inline constexpr int kGroupThreads = 128;
inline constexpr int kProductThreads = 3 * kGroupThreads;
inline constexpr int kGroupRows = 64;
inline constexpr int kTileRows = 2 * kGroupRows;
// The width of everything that the copy engine moves, which it swizzles so that no two rows share a bank.
inline constexpr int kLineBytes = 128;
inline constexpr int kSwizzleBytes = 8 * kLineBytes;
inline constexpr int kSharedBytes = 227 * 1024;

struct Product {
  MatrixMap elements, weights, residual, result;
  // For 8 bits, a factor for each row and one for each column.
  const float* steps;
  const float* scales;
  // It may be null.
  const float* bias;
  int rows, columns, terms;
};

#if __CUDA_ARCH__ == 900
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

// With `kTakeTurns`, each group has whole tiles, and one multiplies while the other writes. Otherwise each has half of
// every tile's rows.
template <int kWidth, bool kTurns>
struct Tiles {
  static constexpr int kColumns = kWidth;
  static constexpr bool kTakeTurns = kTurns;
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
  Barrier filled[kStages], emptied[kStages], has_residual[2];
};

// The compiler does not know that a sum has changed until now.
TRTCORE_INLINE void hold(int& sum) { asm volatile("" : "+r"(sum)::"memory"); }
TRTCORE_INLINE void hold(float& sum) { asm volatile("" : "+f"(sum)::"memory"); }

// What a product does besides multiplying. Its operands have `kBytes` for an element.
template <class Type, int kBytes, bool kResidual, Activation kActivation>
struct Ending {
  static constexpr int kTermsInLine = kLineBytes / kBytes;
  static constexpr bool kIsScaled = kBytes == 1;
  static constexpr bool kHasResidual = kResidual;

  // Finishes a thread's sums. `pairs` begins with that of its first columns. The boxes hold the residual, if any.
  template <class Sum, int kSums>
  static TRTCORE_INLINE void write(Sum (&sums)[kSums], const float* steps, const Pair* pairs, Box* boxes, int row) {
    TRTCORE_UNROLL for (Sum& sum : sums) hold(sum);
    TRTCORE_UNROLL for (int box = 0; box < kSums / 32; ++box) {
      const auto word = [&](int at) -> unsigned& {
        return boxes[box][row + (at % 2 * 8)][(4 * (at / 2 ^ row % 8)) + (threadIdx.x % 4)];
      };
      // All loads come first, since the compiler would keep each behind the store before it.
      Pair own[8];
      unsigned residual[16];
      TRTCORE_UNROLL for (int run = 0; run < 8; ++run) own[run] = pairs[(32 * box) + (4 * run)];
      TRTCORE_UNROLL for (int at = 0; at < 16 && kResidual; ++at) residual[at] = word(at);
      TRTCORE_UNROLL for (int at = 0; at < 16; ++at) {
        const auto result = [&](int side) {
          const float sum = sums[(32 * box) + (2 * at) + side];
          const Pair& pair = own[at / 2];
          float x = kIsScaled ? fmaf(sum * steps[at % 2], pair.scales[side], pair.bias[side]) : sum + pair.bias[side];
          if constexpr (kResidual) x += Type::widened(residual[at] >> (16 * side));
          return activated<Type>(x, kActivation);
        };
        word(at) = Type::paired(result(0), result(1));
      }
    }
  }
};

// The tiles of the result, row by row. The blocks take them in turn.
template <class Memory>
struct Schedule {
  TRTCORE_INLINE explicit Schedule(const Product& job)
      : across(((job.columns - 1) / Memory::kColumns) + 1), count(across * (((job.rows - 1) / kTileRows) + 1)) {}

  TRTCORE_INLINE int top(int tile) const { return tile / across * kTileRows; }
  TRTCORE_INLINE int left(int tile) const { return tile % across * Memory::kColumns; }

  int across, count;
};

template <class End, class Memory>
TRTCORE_INLINE void fill_stages(const Product& job, Memory& memory) {
  const Schedule<Memory> tiles(job);
  typename Memory::Cursor at;
  for (int tile = blockIdx.x; tile < tiles.count; tile += gridDim.x) {
    const int top = tiles.top(tile);
    const int left = tiles.left(tile);
    for (int term = 0; term < job.terms; term += End::kTermsInLine, at.advance()) {
      auto& stage = memory.stages[at.stage];
      Barrier& filled = memory.filled[at.stage];
      memory.emptied[at.stage].wait(at.lap ^ 1);
      filled.arrive_and_expect(sizeof(stage));
      load_box(stage.elements, job.elements, top, term, filled);
      load_box(stage.weights, job.weights, left, term, filled);
    }
  }
}

template <class Sum, class End, class Memory, class Multiply>
TRTCORE_INLINE void compute_tiles(const Product& job, Memory& memory, int group, const Multiply& multiply) {
  constexpr int kHalves = Memory::kHalves;
  const Schedule<Memory> tiles(job);
  typename Memory::Cursor at;
  const int thread = threadIdx.x % kGroupThreads;
  auto& output = memory.outputs[group];
  const auto meet = [&] { asm volatile("bar.sync %0, %1;" ::"r"(1 + group), "n"(kGroupThreads) : "memory"); };
  const auto wait_for_turn = [&] {
    asm volatile("bar.sync %0, %1;" ::"r"(3 + group), "n"(2 * kGroupThreads) : "memory");
  };
  const auto pass_turn = [&] {
    asm volatile("bar.arrive %0, %1;" ::"r"(4 - group), "n"(2 * kGroupThreads) : "memory");
  };
  const auto wait_for_stores = [] { asm volatile("cp.async.bulk.wait_group.read 0;" ::: "memory"); };
  const auto release = [&](int stage) {
    if (thread % kWarp == 0) memory.emptied[stage].arrive();
  };
  // A thread has two neighbouring sums out of every 8 columns, in this row and in the eighth after it.
  const int row = (thread / kWarp * 16) + (thread % kWarp / 4);
  const int first_half = Memory::kTakeTurns ? 0 : group;
  unsigned lap = 0;
  for (int tile = blockIdx.x + (Memory::kTakeTurns ? group * gridDim.x : 0); tile < tiles.count;
       tile += kHalves * gridDim.x, lap ^= 1) {
    const int top = tiles.top(tile) + (first_half * kGroupRows);
    const int left = tiles.left(tile);
    const auto each_box = [&](const auto& move) {
      TRTCORE_UNROLL for (int box = 0; box < kHalves * Memory::kBoxes; ++box) {
        const int half = box / Memory::kBoxes;
        move(output.boxes[half][box % Memory::kBoxes], top + (half * kGroupRows),
             left + (box % Memory::kBoxes * kBoxColumns));
      }
    };
    // These loads have the whole product's time to arrive.
    float steps[kHalves][2];
    TRTCORE_UNROLL for (int line = 0; line < 2 * kHalves && End::kIsScaled; ++line) {
      steps[line / 2][line % 2] = job.steps[min(top + (line / 2 * kGroupRows) + row + (line % 2 * 8), job.rows - 1)];
    }
    const int column = min(left + (2 * thread), job.columns - 2);
    const auto of_column = [&](const float* values, int side) { return values ? values[column + side] : 0; };
    const Pair pair{{of_column(job.scales, 0), of_column(job.scales, 1)},
                    {of_column(job.bias, 0), of_column(job.bias, 1)}};
    if (End::kHasResidual && thread == 0) {
      wait_for_stores();
      Barrier& loaded = memory.has_residual[group];
      loaded.arrive_and_expect(sizeof(output.boxes));
      each_box([&](Box& box, int down, int across) { load_box(box, job.residual, down, across, loaded); });
    }
    __syncwarp();
    if (Memory::kTakeTurns && tile >= gridDim.x) {
      for (int term = 0; term < job.terms; term += End::kTermsInLine) at.advance();
      wait_for_turn();
    }

    Sum sums[kHalves][Memory::kColumns / 2];
    int previous = 0;
    for (int term = 0; term < job.terms; term += End::kTermsInLine, at.advance()) {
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
      if (term > 0) release(previous);
      previous = at.stage;
    }
    if (Memory::kTakeTurns && tile + gridDim.x < tiles.count) pass_turn();
    if (thread < Memory::kColumns / 2) output.pairs[thread] = pair;
    if (thread == 0) wait_for_stores();
    meet();
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    release(previous);
    if (End::kHasResidual) memory.has_residual[group].wait(lap);

    TRTCORE_UNROLL for (int half = 0; half < kHalves; ++half) {
      End::write(sums[half], steps[half], output.pairs + (thread % 4), output.boxes[half], row);
    }
    show_to_copy_engine();
    meet();
    if (thread > 0) continue;
    each_box([&](const Box& box, int down, int across) { store_box(box, job.result, down, across); });
    asm volatile("cp.async.bulk.commit_group;" ::: "memory");
  }
  if (thread == 0) wait_for_stores();
}

// `multiply` is the instruction that multiplies 32 bytes of 64 rows and all columns, and adds to the sums if asked.
template <class Sum, class End, class Memory, class Multiply>
TRTCORE_INLINE void multiply_tiles(const Product& job, const Multiply& multiply) {
  extern __shared__ char unaligned[];
  auto& memory = *reinterpret_cast<Memory*>(unaligned + (-address_of(unaligned) % kSwizzleBytes));
  const int group = __shfl_sync(~0U, threadIdx.x / kGroupThreads, 0);
  if (threadIdx.x < Memory::kStages) {
    memory.filled[threadIdx.x].start(1);
    memory.emptied[threadIdx.x].start(2 / Memory::kHalves * kGroupThreads / kWarp);
    if (threadIdx.x < 2) memory.has_residual[threadIdx.x].start(1);
    show_to_copy_engine();
  }
  if (threadIdx.x == 2 * kGroupThreads) {
    asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(&job.elements), "l"(&job.weights));
  }
  __syncthreads();
  wait_for_earlier_kernels();
  // The group that loads gives its registers to the others.
  if (group == 2) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
    if (threadIdx.x % kGroupThreads == 0) fill_stages<End>(job, memory);
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 232;");
    compute_tiles<Sum, End>(job, memory, group, multiply);
  }
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
