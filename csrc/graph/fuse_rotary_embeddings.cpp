#include <algorithm>
#include <cstring>
#include <set>

#include "graph/passes.h"
#include "graph/patterns.h"

namespace trtcore::graph {
namespace {

class Matcher {
 public:
  explicit Matcher(const Graph& graph) : graph_(graph), producers_(graph) {}

  // The arguments of the rotation that `sum` computes; none if it is something else.
  decltype(Node::arguments) rotation(const Node& sum) const {
    if (sum.op != "aten.add.Tensor" || !is_integer(sum, "alpha", 1)) return {};
    for (const auto& [straight, crossed] : orders(&sum)) {
      for (const auto& [x, cos] : orders(producers_.of(straight, "aten.mul.Tensor"))) {
        for (const auto& [turned, sin] : orders(producers_.of(crossed, "aten.mul.Tensor"))) {
          if (!is_heads(x) || !turns(turned, x) || !is_table(cos, x) || !is_table(sin, x)) continue;
          return {{"self", {ValueRef{x}}}, {"cos", {ValueRef{cos}}}, {"sin", {ValueRef{sin}}}};
        }
      }
    }
    return {};
  }

 private:
  const Shape& shape(int value) const { return graph_.values[value].shape; }

  // The two tensors of a commutative operator, either way round.
  static std::vector<std::pair<int, int>> orders(const Node* node) {
    if (node == nullptr || node->operand("self") == kNoValue || node->operand("other") == kNoValue) return {};
    return {{node->operand("self"), node->operand("other")}, {node->operand("other"), node->operand("self")}};
  }

  bool on_last_axis(const Node& node) const {
    return is_integer(node, "dim", -1) || is_integer(node, "dim", std::ssize(shape(node.outputs[0])) - 1);
  }

  // The two values that are joined along the last axis.
  std::optional<std::pair<int, int>> joined(int value) const {
    const Node* cat = producers_.of(value, "aten.cat");
    if (cat == nullptr || !on_last_axis(*cat)) return std::nullopt;
    const auto& parts = std::get<Argument::List>(cat->argument("tensors")->value);
    if (parts.size() != 2) return std::nullopt;
    return std::pair{std::get<ValueRef>(parts[0].value).id, std::get<ValueRef>(parts[1].value).id};
  }

  // Whether the value is the first or the second half of the last axis of x.
  bool is_half_of(int value, int x, int which) const {
    const Node* node = producers_.of(value);
    if (node == nullptr || node->operand("self") != x || shape(value).empty()) return false;
    const Size& length = shape(value).back();
    if (length * 2 != shape(x).back()) return false;
    if (node->op == "aten.split_with_sizes") return node->outputs.size() == 2 && node->outputs[which] == value;
    if (node->op != "aten.slice.Tensor" || !is_integer(*node, "step", 1)) return false;
    const bool open = std::holds_alternative<std::monostate>(node->argument("start")->value);
    if (which == 0) return open || is_integer(*node, "start", 0);
    return is_integer(*node, "start", length.value()) || is_integer(*node, "start", -length.value());
  }

  bool is_heads(int x) const {
    const Shape& sizes = shape(x);
    return is_float(graph_.values[x].dtype) && sizes.size() == 4 && sizes[1].known() && sizes[3].known() &&
           volume(sizes) != 0;
  }

  // Whether `turned` is cat(-second half of x, first half of x).
  bool turns(int turned, int x) const {
    const auto parts = joined(turned);
    const Node* negation = parts ? producers_.of(parts->first, "aten.neg") : nullptr;
    return parts && negation != nullptr && is_half_of(negation->operand("self"), x, 1) &&
           is_half_of(parts->second, x, 0);
  }

  // Whether the layer can take the value as its cosines or sines: the same for all heads and for both halves.
  bool is_table(int value, int x) const {
    Shape sizes = shape(value);
    if (graph_.values[value].dtype != graph_.values[x].dtype || sizes.size() > 4) return false;
    sizes.insert(sizes.begin(), 4 - sizes.size(), 1);
    const Shape& full = shape(x);
    return (sizes[0] == 1 || sizes[0] == full[0]) && sizes[1] == 1 && (sizes[2] == 1 || sizes[2] == full[2]) &&
           sizes[3] == full[3] && halves_agree(value);
  }

  bool halves_agree(int value) const {
    if (const auto& weights = graph_.values[value].constant) {
      const std::size_t half = shape(value).back().value() / 2 * item_size(weights->dtype());
      const auto* bytes = static_cast<const char*>(weights->data());
      for (std::size_t row = 0; row < weights->bytes(); row += 2 * half) {
        if (std::memcmp(bytes + row, bytes + row + half, half) != 0) return false;
      }
      return true;
    }
    if (const auto parts = joined(value)) return parts->first == parts->second;

    // With one tensor operand and a last axis of unchanged length, these treat both halves alike.
    static const std::set<std::string> alike{"aten.cos",       "aten.sin",         "aten.mul.Tensor", "aten._to_copy",
                                             "aten.clone",     "aten.alias",       "aten.expand",     "aten.view",
                                             "aten.unsqueeze", "aten.slice.Tensor"};
    const Node* node = producers_.of(value);
    if (node == nullptr || !alike.contains(node->op) || node->inputs().size() != 1) return false;
    const int source = node->inputs().front();
    return !shape(source).empty() && shape(source).back() == shape(value).back() && halves_agree(source);
  }

  const Graph& graph_;
  Producers producers_;
};

}  // namespace

void fuse_rotary_embeddings(Graph& graph) {
  const Matcher matcher(graph);
  for (Node& node : graph.nodes) {
    auto arguments = matcher.rotation(node);
    if (arguments.empty()) continue;
    node.op = kRotaryEmbedding;
    node.arguments = std::move(arguments);
  }
}

}  // namespace trtcore::graph
