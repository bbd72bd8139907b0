#include <algorithm>
#include <limits>
#include <numeric>
#include <ranges>
#include <set>

#include "graph/passes.h"
#include "graph/patterns.h"
#include "graph/value_ranges.h"

namespace trtcore::graph {
namespace {

// A gather whose constant indices differ only along the axes from `first` up to, but without, `last`.
struct Lookup {
  int source;
  Ints source_shape;
  int axis;
  Weights indices;
  Ints result_shape;
  int first;
  int last;

  // The elements that these axes of a shape hold, from this one on.
  std::int64_t span(const Ints& shape, int from) const {
    return std::reduce(shape.begin() + from, shape.begin() + last, std::int64_t{1}, std::multiplies());
  }
};

int axis_of(const Argument& argument, int rank) {
  return static_cast<int>(std::get<Size>(argument.value).value() + rank) % rank;
}

std::optional<Lookup> shared_lookup(const Graph& graph, const Producers& producers, const Node* gather) {
  if (gather == nullptr || gather->op != "aten.gather") return std::nullopt;
  const Node* expansion = producers.of(gather->operand("index"), "aten.expand");
  if (expansion == nullptr) return std::nullopt;
  const Value& indices = graph.values[expansion->operand("self")];
  const Shape& from = graph.values[gather->operand("self")].shape;
  const Shape& to = graph.values[gather->outputs.front()].shape;
  if (!indices.constant || !known(from) || !known(to) || volume(to).value() <= indices.constant->count()) return {};

  const int rank = static_cast<int>(to.size());
  const int axis = axis_of(*gather->argument("dim"), rank);
  Lookup lookup{gather->operand("self"), values(from), axis, *indices.constant, values(to), axis, axis + 1};
  Shape own = indices.shape;
  own.insert(own.begin(), rank - own.size(), 1);
  for (int at = 0; at < rank; ++at) {
    if (at != axis && from[at] != to[at]) return std::nullopt;
    if (own[at] == 1) continue;
    lookup.first = std::min(lookup.first, at);
    lookup.last = std::max(lookup.last, at + 1);
  }
  const bool is_valid = lies_within(indices.range, 0, from[axis] - 1, graph.ranges);
  const bool fits = lookup.span(lookup.source_shape, lookup.first) <= std::numeric_limits<std::int32_t>::max();
  if (!is_valid || !fits || lookup.span(lookup.result_shape, lookup.first) != lookup.indices.count()) return {};
  return lookup;
}

// Where each element of the result, with its axes in this order, lies in the flattened axes of the source.
Weights places(const Lookup& lookup, const std::vector<int>& order) {
  std::vector<std::int64_t> found(lookup.indices.count());
  for (std::int64_t element = 0; element < std::ssize(found); ++element) {
    std::int64_t rest = element;
    std::int64_t index = 0;
    for (int at = lookup.last; at-- > lookup.first;) {
      const int axis = order[at];
      const std::int64_t position = rest % lookup.result_shape[axis];
      rest /= lookup.result_shape[axis];
      index += position * lookup.span(lookup.result_shape, axis + 1);
      if (axis != lookup.axis) found[element] += position * lookup.span(lookup.source_shape, axis + 1);
    }
    found[element] += lookup.indices.at(index).integer() * lookup.span(lookup.source_shape, lookup.axis + 1);
  }
  return Weights::of(DType::Int32, found);
}

// The nodes that give the result of `last`, which is the gather or a transposition of it. None if there is no such
// form.
std::vector<Node> flattened(Graph& graph, const Lookup& lookup, const Node& last) {
  const int rank = static_cast<int>(lookup.result_shape.size());
  std::vector<int> order(rank);
  for (int at = 0; at < rank; ++at) {
    const Argument* dims = last.argument("dims");
    order[at] = dims != nullptr ? axis_of(std::get<Argument::List>(dims->value)[at], rank) : at;
    if (order[at] != at && (at < lookup.first || at >= lookup.last)) return {};
  }
  const auto flat = [&](Ints shape) {
    shape[lookup.first] = lookup.span(shape, lookup.first);
    shape.erase(shape.begin() + lookup.first + 1, shape.begin() + lookup.last);
    return graph.add({graph.values[lookup.source].dtype, to_shape(shape), {}, {}});
  };
  const ValueRange within{0, lookup.span(lookup.source_shape, lookup.first) - 1};
  const ValueRef table{graph.add({DType::Int32, {lookup.indices.count()}, places(lookup, order), {}, within})};
  const ValueRef rows{flat(lookup.source_shape)};
  const ValueRef picked{flat(lookup.result_shape)};
  const Argument axis{Size(lookup.first)};
  return {{"aten.view", {{"self", {ValueRef{lookup.source}}}}, {rows.id}, last.origin, {}},
          {"aten.index_select", {{"self", {rows}}, {"dim", axis}, {"index", {table}}}, {picked.id}, last.origin, {}},
          {"aten.view", {{"self", {picked}}}, last.outputs, last.origin, {}}};
}

}  // namespace

void flatten_shared_lookups(Graph& graph) {
  const Producers producers(graph);
  const std::vector<int> uses = graph.use_counts();
  std::set<const Node*> replaced;
  std::vector<Node> nodes;
  // Backwards, so that a transposition takes its gather before that gets a table of its own.
  for (const Node& node : graph.nodes | std::views::reverse) {
    if (replaced.contains(&node)) continue;
    const bool transposes = node.op == "aten.permute" && uses[node.operand("self")] == 1;
    const Node* gather = transposes ? producers.of(node.operand("self")) : &node;
    const auto lookup = shared_lookup(graph, producers, gather);
    const std::vector<Node> replacement = lookup ? flattened(graph, *lookup, node) : std::vector<Node>{};
    if (replacement.empty()) {
      nodes.push_back(node);
    } else {
      replaced.insert(gather);
      nodes.insert(nodes.end(), replacement.rbegin(), replacement.rend());
    }
  }
  if (replaced.empty()) return;
  graph.nodes.assign(nodes.rbegin(), nodes.rend());
  drop_unused_nodes(graph);
}

}  // namespace trtcore::graph
