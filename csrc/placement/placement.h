// Takes heavy operators out of an engine, to run between smaller engines in other kernels. Which of them gain by that
// is for the caller to measure. The graph has been optimised for an engine. If its shapes change, see ranges.h.
#pragma once

#include <set>

#include "graph/graph.h"

namespace trtcore::placement {

// An operator with a kernel for it outside TensorRT. An operator with two such kernels is two candidates.
struct Candidate {
  int node = 0;
  // For PyTorch's kernels "attention", "product", "convolution" or "recurrent". For trtcore's "fused", "quantized",
  // "first", "last", "depthwise", "norm", "pooling", "resize" or "steps".
  std::string kind;
  // The same for operators that do the same work, in any model.
  std::string key;
  // Its multiplications and additions, roughly.
  double work = 0;
  // The nodes that would cost nothing any more: its own, its residual sum and its activation, or the steps of attention
  // and the rearrangements around it.
  std::vector<int> absorbed;
  // Whether the engine after it would have to add its bias.
  bool leaves_bias = false;
};

std::vector<Candidate> candidates(const graph::Graph& graph);

// An engine, or the nodes that PyTorch runs between two engines. These are ATen's and trtcore's operators.
struct Stage {
  bool engine = false;
  graph::Graph graph;
};

// Stages in running order. They number their values alike, and the graph's inputs keep their numbers.
struct Placed {
  std::vector<Stage> stages;
  // The value for each of the graph's outputs.
  std::vector<int> outputs;
};

// Runs the candidates with these keys outside the engines. Of two for one operator, the later is taken.
Placed place(const graph::Graph& graph, const std::set<std::string>& keys);

// What PyTorch would run for one candidate, for timing it. Its inputs have the layouts that suit it.
graph::Graph trial(const graph::Graph& graph, const Candidate& candidate);

}  // namespace trtcore::placement
