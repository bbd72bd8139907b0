#include "graph/partition.h"

#include <algorithm>
#include <map>
#include <set>

namespace trtcore::graph {

std::vector<Segment> partition(const Graph& graph, const std::vector<bool>& converts) {
  // Even stages run in PyTorch and odd ones in engines. Inputs and constants come before all of them.
  constexpr int kGiven = -1;
  std::vector<int> stage_of_value(graph.values.size(), kGiven);
  std::map<int, Segment> stages;
  std::map<int, std::set<int>> crossing_into;
  std::set<int> leaving(graph.outputs.begin(), graph.outputs.end());
  int last_ordered = 0;
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const std::vector<int> inputs = node.inputs();
    int stage = node.ordered ? last_ordered : 0;
    for (const int id : inputs) stage = std::max(stage, stage_of_value.at(id));
    if ((stage % 2 == 1) != converts.at(index)) ++stage;
    if (node.ordered) last_ordered = stage;

    stages[stage].nodes.push_back(static_cast<int>(index));
    for (const int id : node.outputs) stage_of_value.at(id) = stage;
    for (const int id : inputs) {
      if (stage_of_value[id] == stage || graph.values[id].constant) continue;
      crossing_into[stage].insert(id);
      leaving.insert(id);
    }
  }
  for (const int id : leaving) {
    if (stage_of_value.at(id) != kGiven) stages[stage_of_value[id]].outputs.push_back(id);
  }

  std::vector<Segment> segments;
  for (auto& [stage, segment] : stages) {
    segment.engine = stage % 2 == 1;
    segment.inputs.assign(crossing_into[stage].begin(), crossing_into[stage].end());
    if (!segment.engine || !segment.outputs.empty()) segments.push_back(std::move(segment));
  }
  return segments;
}

Graph extract(const Graph& graph, const Segment& segment) {
  Graph part{graph.values, {}, segment.inputs, segment.outputs, graph.ranges};
  for (const int index : segment.nodes) part.nodes.push_back(graph.nodes.at(index));
  return part;
}

}  // namespace trtcore::graph
