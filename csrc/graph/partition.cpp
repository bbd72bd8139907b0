#include "graph/partition.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace trtcore::graph {

namespace {

using Names = std::set<std::string>;

// A stage, and which of its segments.
using Place = std::pair<int, std::size_t>;
// Inputs and constants come before all stages.
constexpr Place kGiven{-1, 0};

// Where the nodes of a stage run.
struct Kind {
  bool engine = false;
  bool light = false;
  Names data_sizes;

  bool operator==(const Kind&) const = default;
};

void add_symbols(const Argument& argument, Names& names) {
  if (const auto* size = std::get_if<Size>(&argument.value)) names.merge(size->symbols());
  if (const auto* items = std::get_if<Argument::List>(&argument.value)) {
    for (const Argument& item : *items) add_symbols(item, names);
  }
}

// The sizes from data in each node's arguments and shapes.
std::vector<Names> mentioned(const Graph& graph, const DataSizes& data_sizes) {
  std::vector<Names> all(graph.nodes.size());
  if (data_sizes.empty()) return all;
  for (std::size_t index = 0; index < all.size(); ++index) {
    const Node& node = graph.nodes[index];
    for (const auto& [name, argument] : node.arguments) add_symbols(argument, all[index]);
    for (const std::vector<int>& ids : {node.inputs(), node.outputs}) {
      for (const int id : ids) {
        for (const Size& size : graph.values.at(id).shape) all[index].merge(size.symbols());
      }
    }
    std::erase_if(all[index], [&](const std::string& name) { return !data_sizes.contains(name); });
  }
  return all;
}

// For each node, the sizes that it mentions or that are mentioned both before and after it. So the arithmetic on a mean
// over such an axis stays in the engine of the tensor that it then normalises.
std::vector<Names> spanning(const Graph& graph, const std::vector<Names>& mentions) {
  const auto pass_on = [&](std::size_t index, const auto& from, const auto& to, std::vector<Names>& of_value) {
    Names names = mentions[index];
    for (const int id : from) names.insert(of_value.at(id).begin(), of_value.at(id).end());
    for (const int id : to) of_value.at(id).insert(names.begin(), names.end());
    return names;
  };
  std::vector<Names> before(graph.values.size());
  std::vector<Names> after(graph.values.size());
  std::vector<Names> spans;
  spans.reserve(mentions.size());
  for (const Node& node : graph.nodes) spans.push_back(pass_on(spans.size(), node.inputs(), node.outputs, before));
  for (std::size_t index = spans.size(); index-- > 0;) {
    const Names later = pass_on(index, graph.nodes[index].outputs, graph.nodes[index].inputs(), after);
    std::erase_if(spans[index], [&](const std::string& name) { return !later.contains(name); });
  }
  return spans;
}

// For each assertion about sizes from data, those sizes. It is empty for every other node.
std::vector<Names> asserted(const Graph& graph, const std::vector<Names>& mentions, const DataSizes& data_sizes) {
  std::vector<Names> all = mentions;
  for (const auto& [name, origin] : data_sizes) all.at(origin).insert(name);
  std::vector<Names> of_number(graph.values.size());
  for (std::size_t index = 0; index < all.size(); ++index) {
    const Node& node = graph.nodes[index];
    for (const int id : node.inputs()) all[index].insert(of_number.at(id).begin(), of_number.at(id).end());
    for (const int id : node.outputs) {
      if (graph.values.at(id).dtype == DType::Other) of_number[id] = all[index];
    }
    if (node.op != "aten._assert_scalar" && node.op != "aten.sym_constrain_range_for_size") all[index].clear();
  }
  return all;
}

}  // namespace

std::vector<Segment> partition(const Graph& graph, const std::vector<bool>& converts, std::size_t most_nodes,
                               const DataSizes& data_sizes, const std::set<int>& light) {
  const std::vector<Names> mentions = mentioned(graph, data_sizes);
  const std::vector<Names> spans = data_sizes.empty() ? mentions : spanning(graph, mentions);
  const std::vector<Names> assertions = data_sizes.empty() ? mentions : asserted(graph, mentions, data_sizes);
  std::vector<Kind> stages{Kind{}};
  // The stage from which each size from data is known, with all that has been asserted of it so far.
  std::map<std::string, int> known_from;
  std::vector<Place> place_of_value(graph.values.size(), kGiven);
  std::map<Place, Segment> places;
  std::map<int, std::size_t> nodes_in_stage;
  std::map<Place, std::set<int>> crossing_into;
  std::set<int> leaving;
  int last_ordered = 0;
  for (std::size_t index = 0; index < graph.nodes.size(); ++index) {
    const Node& node = graph.nodes[index];
    const std::vector<int> inputs = node.inputs();
    // The assertions about one image's boxes need not wait for another image's.
    const bool ordered = node.ordered && node.op != kRequire && assertions[index].empty();
    const bool is_light = light.contains(static_cast<int>(index));
    Kind kind = converts.at(index) ? Kind{true, is_light, is_light ? Names{} : spans[index]} : Kind{};
    int stage = ordered ? last_ordered : 0;
    for (const int id : inputs) stage = std::max(stage, place_of_value.at(id).first);
    for (const std::string& name : spans[index]) stage = std::max(stage, known_from[name]);
    if (node.op == kRequire && kind.engine && stages[stage].engine) kind = stages[stage];
    stage = static_cast<int>(std::find(stages.begin() + stage, stages.end(), kind) - stages.begin());
    if (stage == std::ssize(stages)) stages.push_back(kind);
    if (ordered) last_ordered = stage;
    for (const auto& [name, origin] : data_sizes) {
      if (std::cmp_equal(origin, index) || assertions[index].contains(name)) {
        known_from[name] = std::max(known_from[name], stage);
      }
    }

    const Place place{stage, kind.engine ? nodes_in_stage[stage]++ / most_nodes : 0};
    places[place].nodes.push_back(static_cast<int>(index));
    if (kind.engine) places[place].data_sizes.insert(spans[index].begin(), spans[index].end());
    for (const int id : node.outputs) place_of_value.at(id) = place;
    for (const int id : inputs) {
      if (place_of_value[id] == place || graph.values[id].constant) continue;
      crossing_into[place].insert(id);
      leaving.insert(id);
    }
  }
  // The results come first and in the model's order, since applications bind a plain plan's outputs by their index.
  std::vector<int> in_order = graph.outputs;
  in_order.insert(in_order.end(), leaving.begin(), leaving.end());
  std::set<int> listed;
  for (const int id : in_order) {
    if (place_of_value.at(id) != kGiven && listed.insert(id).second) places[place_of_value[id]].outputs.push_back(id);
  }

  std::vector<Segment> segments;
  for (auto& [place, segment] : places) {
    segment.engine = stages[place.first].engine;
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
