// All steps of an LSTM's or a GRU's layer in one kernel, on Hopper. A cluster of blocks has some sequences of the
// batch, and keeps the weights in its registers. After each step, its blocks send each other their parts of the new
// state.
#pragma once

#ifndef __CUDACC__
#include "kernels/hopper.h"
#endif

// NOLINTBEGIN(*-avoid-c-arrays)
namespace trtcore::kernels {

// A block computes this many units of the state, for this many sequences, with a thread for each.
inline constexpr int kUnitsOfBlock = 32;
inline constexpr int kSequencesOfCluster = 8;
inline constexpr int kRecurrenceThreads = kUnitsOfBlock * kSequencesOfCluster;

// One direction of a layer, in PyTorch's order of gates. Only an LSTM has cells.
struct Direction {
  // What the input and its bias add to each gate at each step.
  const void* drives;
  const void* weights;
  // It may be null.
  const void* bias;
  const void* first_states;
  const void* first_cells;
  void* last_states;
  void* last_cells;
};

struct Recurrence {
  Direction forward, backward;
  void* output;
  int directions, steps, sequences;
  // In the drives and the output, the rows from one step to the next, and from one sequence to the next.
  int step_rows, sequence_rows;
};

#if __CUDA_ARCH__ == 900
template <class Type, int kUnits, int kGates>
TRTCORE_INLINE void recur(const Recurrence& job) {
  using Element = typename Type::Element;
  using Words = Lanes<unsigned, 4>;
  using Part = Element[kSequencesOfCluster][kUnitsOfBlock];
  constexpr int kBlocks = kUnits / kUnitsOfBlock;
  // Two warps have the gates of the same 8 units. Each sums over half of the state, and finishes half of the sequences.
  constexpr int kPartsOfWarp = kBlocks / 2;
  constexpr int kPairs = kRecurrenceThreads / kWarp / 2;
  // Steps take turns with the two of each, so that a block which is a step ahead overwrites nothing.
  __shared__ alignas(16) Part states[2][kBlocks], outgoing[2];
  __shared__ Barrier arrived[2];
  __shared__ Lanes<float, 4> partners[kRecurrenceThreads];

  const int block = blockIdx.x % kBlocks;
  const int backward = blockIdx.x / kBlocks % job.directions;
  const int first_sequence = blockIdx.x / kBlocks / job.directions * kSequencesOfCluster;
  const Direction own = backward ? job.backward : job.forward;
  const int lane = threadIdx.x % kWarp;
  const int pair = threadIdx.x / kWarp % kPairs;
  const int half = threadIdx.x / kWarp / kPairs;
  const int place = (8 * pair) + (lane / 4);
  const int unit = (block * kUnitsOfBlock) + place;
  const int slot = (lane % 4 * 2) + half;
  // Sequences past the end repeat the last one, and write nothing.
  const auto sequence_in = [&](int at) -> long long { return min(first_sequence + at, job.sequences - 1); };
  const bool writes = first_sequence + slot < job.sequences;
  const long long own_state = (sequence_in(slot) * kUnits) + unit;
  const auto read = [](const void* elements, long long at) { return static_cast<const Element*>(elements)[at]; };

  if (threadIdx.x < 2) arrived[threadIdx.x].start(1);
  wait_for_earlier_kernels();
  // The instruction does not mind the order of the terms, so long as both operands have the same.
  Words weights[kPartsOfWarp][4]{};
  float bias[4]{};
  TRTCORE_UNROLL for (int gate = 0; gate < kGates; ++gate) {
    const Words* row = static_cast<const Words*>(own.weights) + (((gate * kUnits) + unit) * (kUnits / 8));
    TRTCORE_UNROLL for (int at = 0; at < kPartsOfWarp; ++at) {
      weights[at][gate] = row[(((half * kPartsOfWarp) + at) * 4) + (lane % 4)];
    }
    if (own.bias) bias[gate] = Type::widened(read(own.bias, (gate * kUnits) + unit));
  }
  TRTCORE_UNROLL for (int part = 0; part < kBlocks; ++part) {
    const int at = threadIdx.x / kWarp;
    states[0][part][at][lane] = read(own.first_states, (sequence_in(at) * kUnits) + (part * kUnitsOfBlock) + lane);
  }
  // What a unit carries in float32: an LSTM's cell, or a GRU's state.
  float carried = Type::widened(read(kGates == 4 ? own.first_cells : own.first_states, own_state));
  const auto row_at = [&](int step) {
    return (sequence_in(slot) * job.sequence_rows) + (1LL * (backward ? job.steps - 1 - step : step) * job.step_rows);
  };
  Element next[kGates];
  const auto fetch = [&](int step) {
    TRTCORE_UNROLL for (int gate = 0; gate < kGates; ++gate) {
      next[gate] = read(own.drives, (((row_at(step) * kGates) + gate) * kUnits) + unit);
    }
  };
  fetch(0);
  show_to_copy_engine();
  meet_cluster();

  const auto tanh = [](float x) { return (2 * Type::sigmoid(2 * x)) - 1; };
  Element state{};
  for (int step = 0; step < job.steps; ++step) {
    const int turn = step % 2;
    const bool goes_on = step + 1 < job.steps;
    float drives[4]{};
    TRTCORE_UNROLL for (int gate = 0; gate < kGates; ++gate) drives[gate] = Type::widened(next[gate]);
    if (goes_on) fetch(step + 1);
    if (step > 0) arrived[turn].wait((step - 1) / 2 % 2);
    if (goes_on && threadIdx.x == 0) arrived[turn ^ 1].arrive_and_expect(sizeof(states[0]));
    __syncwarp();

    // For each pair of gates, two sums that do not wait for each other.
    float sums[2][2][4]{};
    TRTCORE_UNROLL for (int at = 0; at < kPartsOfWarp; ++at) {
      const Words given = reinterpret_cast<const Words*>(states[turn][(half * kPartsOfWarp) + at])[lane];
      TRTCORE_UNROLL for (int each = 0; each < 4; ++each) {
        const unsigned* upper = weights[at][each / 2 * 2].at + (each % 2 * 2);
        const unsigned* lower = weights[at][(each / 2 * 2) + 1].at + (each % 2 * 2);
        const unsigned operand[]{upper[0], lower[0], upper[1], lower[1]};
        add_product(Type{}, sums[each / 2][each % 2], operand, given.at + (each % 2 * 2));
      }
    }
    float gates[4];
    Lanes<float, 4> others;
    TRTCORE_UNROLL for (int gate = 0; gate < 4; ++gate) {
      const auto of = [&](int side) {
        return sums[gate / 2][0][(gate % 2 * 2) + side] + sums[gate / 2][1][(gate % 2 * 2) + side];
      };
      gates[gate] = (half ? of(1) : of(0)) + bias[gate];
      others.at[gate] = half ? of(0) : of(1);
    }
    partners[threadIdx.x ^ (kRecurrenceThreads / 2)] = others;
    asm volatile("bar.sync %0, %1;" ::"r"(1 + pair), "n"(2 * kWarp) : "memory");
    others = partners[threadIdx.x];
    TRTCORE_UNROLL for (int gate = 0; gate < 4; ++gate) gates[gate] += others.at[gate];

    const auto opened = [&](int gate) { return Type::sigmoid(drives[gate] + gates[gate]); };
    if constexpr (kGates == 4) {
      carried = (opened(1) * carried) + (opened(0) * tanh(drives[2] + gates[2]));
      state = Type::narrowed(opened(3) * tanh(carried));
    } else {
      const float fresh = tanh(drives[2] + (opened(0) * gates[2]));
      carried = fresh + (opened(1) * (carried - fresh));
      state = Type::narrowed(carried);
    }
    outgoing[turn][slot][place] = state;
    show_to_copy_engine();
    __syncthreads();
    // The warps share the sending.
    const int receiver = (lane * 2 * kPairs) + (threadIdx.x / kWarp);
    if (goes_on && receiver < kBlocks) send(receiver, outgoing[turn], states[turn ^ 1][block], arrived[turn ^ 1]);
    if (writes)
      static_cast<Element*>(job.output)[(((row_at(step) * job.directions) + backward) * kUnits) + unit] = state;
  }
  if (writes) static_cast<Element*>(own.last_states)[own_state] = state;
  if (writes && kGates == 4) static_cast<Element*>(own.last_cells)[own_state] = Type::narrowed(carried);
  // Another block may not yet have all that this one sent.
  meet_cluster();
}
#endif

}  // namespace trtcore::kernels
// NOLINTEND(*-avoid-c-arrays)
