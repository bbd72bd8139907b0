#include "placement/ranges.h"

#include "common/errors.h"
#include "graph/partition.h"
#include "placement/products.h"

namespace trtcore::placement {
namespace {

using graph::Graph;

Shape smallest(const Graph& graph, int id) {
  SymbolValues lowest;
  for (const auto& [name, range] : graph.ranges) lowest[name] = range.low;
  return to_shape(evaluate(graph.values[id].shape, lowest));
}

}  // namespace

std::vector<Candidate> candidates_over_range(const Graph& graph) {
  std::vector<Candidate> found;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const graph::Node& node = graph.nodes[index];
    if (!is_product_of_quantized_weights(graph, node)) continue;
    std::string key = node.op;
    for (const int id : node.inputs()) key += text(' ', graph.values[id].dtype, smallest(graph, id));
    const Size work = volume(smallest(graph, node.outputs.front())) * graph.values[node.operand("input")].shape.back();
    found.push_back({index, "quantized", key, static_cast<double>(work.value()), {}});
  }
  return found;
}

Placed place_over_range(const Graph& graph, const std::set<std::string>& keys) {
  std::vector<bool> in_engine(graph.nodes.size(), true);
  for (const Candidate& each : candidates_over_range(graph)) in_engine[each.node] = !keys.contains(each.key);
  Placed placed{{}, graph.outputs};
  for (const graph::Segment& segment : graph::partition(graph, in_engine)) {
    placed.stages.push_back({segment.engine, graph::extract(graph, segment)});
  }
  return placed;
}

Graph trial_over_range(const Graph& graph, const Candidate& candidate) {
  const graph::Node& node = graph.nodes[candidate.node];
  Graph alone{graph.values, {node}, {node.operand("input")}, node.outputs, {}};
  for (const int id : {alone.inputs.front(), alone.outputs.front()}) alone.values[id].shape = smallest(graph, id);
  return alone;
}

}  // namespace trtcore::placement
