#include <algorithm>
#include <array>

#include "graph/passes.h"
#include "graph/patterns.h"

namespace trtcore::graph {
namespace {

// The nodes that give queries, keys or values: a projection, a view with an axis of heads, and a transposition.
struct Path {
  const Node* projection = nullptr;
  const Node* view = nullptr;
  const Node* permutation = nullptr;
};
using Paths = std::array<Path, 3>;

bool puts_heads_first(const Node& permutation) {
  const auto& order = std::get<Argument::List>(permutation.argument("dims")->value);
  return std::ranges::equal(order, std::array{0, 2, 1, 3},
                            [](const Argument& axis, int expected) { return is_integer(axis, expected); });
}

// Each output channel has scales of its own, so only their number must agree.
bool are_treated_alike(const Treatment& first, const Treatment& second) {
  const auto shared = [](const Treatment& treatment) {
    const Quantization& how = treatment.quantization;
    return std::tuple{treatment.narrow, how.stored,        how.rounds_input, how.step,
                      how.zero,         how.scales.size(), how.smoothing};
  };
  return shared(first) == shared(second);
}

class Merger {
 public:
  explicit Merger(Graph& graph) : graph_(graph), producers_(graph), uses_(graph.use_counts()) {}

  void merge(const Node& attention) {
    const Paths paths{path_to(attention.operand("query")), path_to(attention.operand("key")),
                      path_to(attention.operand("value"))};
    if (!are_alike(paths)) return;
    const Node* first = std::ranges::min(paths, {}, &Path::projection).projection;
    std::vector<Node> nodes;
    if (are_linear(paths)) {
      nodes.push_back(joined_linear(paths));
    } else if (!are_thirds(paths)) {
      return;
    }
    const int packed = nodes.empty() ? first->operand("self") : nodes.front().outputs.front();
    Node split{std::string(kSplitHeads), {{"self", {ValueRef{packed}}}}, {}, paths[0].permutation->origin, {}};
    split.treatment.narrow = first->treatment.narrow;
    for (const Path& path : paths) {
      split.outputs.push_back(path.permutation->outputs.front());
      for (const Node* node : {path.projection, path.view, path.permutation}) replacements_[node] = {};
    }
    nodes.push_back(std::move(split));
    replacements_[first] = std::move(nodes);
  }

  std::vector<Node> rewritten() {
    std::vector<Node> nodes;
    for (Node& node : graph_.nodes) {
      if (const auto found = replacements_.find(&node); found != replacements_.end()) {
        nodes.insert(nodes.end(), found->second.begin(), found->second.end());
      } else {
        nodes.push_back(std::move(node));
      }
    }
    return nodes;
  }

 private:
  const Shape& shape(int value) const { return graph_.values[value].shape; }

  // Without a projection unless all three nodes are there, and nothing else needs what lies between them.
  Path path_to(int heads) const {
    const Node* permutation = producers_.of(heads, "aten.permute");
    if (permutation == nullptr || !puts_heads_first(*permutation) || volume(shape(heads)) == 0) return {};
    const int viewed = permutation->operand("self");
    const Node* view = producers_.of(viewed, "aten.view");
    if (view == nullptr || replacements_.contains(view)) return {};
    const int flat = view->operand("self");
    const Shape& sizes = shape(viewed);
    if (uses_[viewed] != 1 || uses_[flat] != 1 || shape(flat) != Shape{sizes[0], sizes[1], sizes[2] * sizes[3]})
      return {};
    return {producers_.of(flat), view, permutation};
  }

  bool are_alike(const Paths& paths) const {
    if (std::ranges::any_of(paths, [](const Path& path) { return path.projection == nullptr; })) return false;
    if (paths[0].view == paths[1].view || paths[0].view == paths[2].view || paths[1].view == paths[2].view)
      return false;
    return std::ranges::all_of(paths, [&](const Path& path) {
      return are_treated_alike(path.projection->treatment, paths[0].projection->treatment) &&
             shape(path.view->outputs.front()) == shape(paths[0].view->outputs.front());
    });
  }

  // Whether they are the parts of one tensor's last axis, in order.
  bool are_thirds(const Paths& paths) const {
    const Node& split = *paths[0].projection;
    return split.op == "aten.split_with_sizes" && (is_integer(split, "dim", 2) || is_integer(split, "dim", -1)) &&
           std::ranges::equal(split.outputs, paths, {}, {},
                              [](const Path& path) { return path.view->operand("self"); });
  }

  // Whether they are linear layers of one input, with constant matrices, and with a bias in all or in none.
  bool are_linear(const Paths& paths) const {
    const Node& first = *paths[0].projection;
    const auto is_constant = [&](int value) { return value != kNoValue && graph_.values[value].constant; };
    return std::ranges::all_of(paths, [&](const Path& path) {
      const Node& node = *path.projection;
      if (node.op != "aten.linear" || node.operand("input") != first.operand("input")) return false;
      const int bias = node.operand("bias");
      const bool bias_fits = first.operand("bias") == kNoValue
                                 ? bias == kNoValue
                                 : is_constant(bias) && shape(bias) == Shape{shape(node.outputs.front()).back()};
      const int weight = node.operand("weight");
      return is_constant(weight) && shape(weight).size() == 2 && bias_fits;
    });
  }

  Node joined_linear(const Paths& paths) {
    Node linear = *paths[0].projection;
    for (const std::string_view name : {"weight", "bias"}) {
      if (linear.operand(name) != kNoValue) linear.set(name, {ValueRef{joined_constant(paths, name)}});
    }
    std::vector<float>& scales = linear.treatment.quantization.scales;
    for (const Path& path : {paths[1], paths[2]}) {
      std::ranges::copy(path.projection->treatment.quantization.scales, std::back_inserter(scales));
    }
    Value result = graph_.values[linear.outputs.front()];
    result.shape.back() = result.shape.back() * std::ssize(paths);
    linear.outputs = {graph_.add(result)};
    return linear;
  }

  int joined_constant(const Paths& paths, std::string_view name) {
    std::vector<Weights> parts;
    Value joined;
    for (const Path& path : paths) {
      joined = graph_.values[path.projection->operand(name)];
      if (joined.constant) parts.push_back(*joined.constant);
    }
    joined.shape.front() = joined.shape.front() * std::ssize(paths);
    joined.constant = Weights::joined(parts);
    return graph_.add(joined);
  }

  Graph& graph_;
  Producers producers_;
  std::vector<int> uses_;
  std::map<const Node*, std::vector<Node>> replacements_;
};

}  // namespace

void merge_projections(Graph& graph) {
  Merger merger(graph);
  for (const Node& node : graph.nodes) {
    if (node.op == kAttention) merger.merge(node);
  }
  graph.nodes = merger.rewritten();
}

}  // namespace trtcore::graph
