#pragma once

#include <limits>
#include <vector>

#include "graph/graph.h"

namespace trtcore::graph {

// Nodes that run together, in one engine or in PyTorch.
struct Segment {
  bool engine = false;
  std::vector<int> nodes;
  // Values that come from outside, constants aside.
  std::vector<int> inputs;
  // Values that later segments or the caller read.
  std::vector<int> outputs;
};

// Splits the graph into alternating segments, in running order. Each node joins the earliest segment of its
// kind that has its inputs, so independent fallbacks share one break. An engine's segment is cut after `most_nodes`.
std::vector<Segment> partition(const Graph& graph, const std::vector<bool>& converts,
                               std::size_t most_nodes = std::numeric_limits<std::size_t>::max());

// The segment as a graph of its own. Values keep their indices.
Graph extract(const Graph& graph, const Segment& segment);

}  // namespace trtcore::graph
