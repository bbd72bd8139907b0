#pragma once

#include <limits>
#include <map>
#include <set>
#include <string>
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
  // For an engine, the sizes from data that it is built over. It runs only while all of them are within their ranges.
  std::set<std::string> data_sizes;
};

// Each symbol whose value depends on data, with the node from whose results it is read. That node must not convert.
using DataSizes = std::map<std::string, int>;

// Splits the graph into alternating segments, in running order. Each node joins the earliest segment of its
// kind that has its inputs, so independent fallbacks share one break. An engine's segment is cut after `most_nodes`.
// Nodes over different sizes from data get different engines, so that one expert with no tokens stops no other. Only
// the `light` ones share engines whatever their sizes, since for them the number of launches is what counts.
std::vector<Segment> partition(const Graph& graph, const std::vector<bool>& converts,
                               std::size_t most_nodes = std::numeric_limits<std::size_t>::max(),
                               const DataSizes& data_sizes = {}, const std::set<int>& light = {});

// The segment as a graph of its own. Values keep their indices.
Graph extract(const Graph& graph, const Segment& segment);

}  // namespace trtcore::graph
