#include "graph/partition.h"

#include <algorithm>
#include <map>
#include <set>

namespace trtcore::graph {

namespace {

// A stage, and which of its segments. Even stages run in PyTorch and odd ones in engines.
using Place = std::pair<int, std::size_t>;
// Inputs and constants come before all stages.
constexpr Place kGiven{-1, 0};

bool is_engine(int stage) { return stage % 2 == 1; }

}  // namespace

std::vector<Segment> partition(const Graph& graph, const std::vector<bool>& converts, std::size_t most_nodes) {
  std::vector<Place> place_of_value(graph.values.size(), kGiven);
  std::map<Place, Segment> places;
  std::map<int, std::size_t> nodes_in_stage;
  std::map<Place, std::set<int>> crossing_into;
  std::set<int> leaving(graph.outputs.begin(), graph.outputs.end());
  int last_ordered = 0;
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const std::vector<int> inputs = node.inputs();
    const bool ordered = node.ordered && node.op != kRequire;
    int stage = ordered ? last_ordered : 0;
    for (const int id : inputs) stage = std::max(stage, place_of_value.at(id).first);
    if (is_engine(stage) != converts.at(index)) ++stage;
    if (ordered) last_ordered = stage;

    const Place place{stage, is_engine(stage) ? nodes_in_stage[stage]++ / most_nodes : 0};
    places[place].nodes.push_back(static_cast<int>(index));
    for (const int id : node.outputs) place_of_value.at(id) = place;
    for (const int id : inputs) {
      if (place_of_value[id] == place || graph.values[id].constant) continue;
      crossing_into[place].insert(id);
      leaving.insert(id);
    }
  }
  for (const int id : leaving) {
    if (place_of_value.at(id) != kGiven) places[place_of_value[id]].outputs.push_back(id);
  }

  std::vector<Segment> segments;
  for (auto& [place, segment] : places) {
    segment.engine = is_engine(place.first);
    segment.inputs.assign(crossing_into[place].begin(), crossing_into[place].end());
    const bool checks = std::ranges::any_of(segment.nodes, [&](int at) { return graph.nodes[at].op == kRequire; });
    if (!segment.engine || !segment.outputs.empty() || checks) segments.push_back(std::move(segment));
  }
  return segments;
}

Graph extract(const Graph& graph, const Segment& segment) {
  Graph part{graph.values, {}, segment.inputs, segment.outputs, graph.ranges};
  for (const int index : segment.nodes) part.nodes.push_back(graph.nodes.at(index));
  return part;
}

}  // namespace trtcore::graph
