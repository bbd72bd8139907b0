#include <algorithm>
#include <array>
#include <limits>
#include <tuple>

#include "graph/passes.h"
#include "graph/patterns.h"

namespace trtcore::graph {
namespace {

enum class Mask : std::uint8_t { Other, Open, Causal };

// The operators of which masks are made, and which treat all rows alike.
constexpr std::array kRowByRow{
    "aten._to_copy",    "aten.bitwise_and.Tensor", "aten.bitwise_not", "aten.expand",     "aten.logical_and",
    "aten.logical_not", "aten.masked_fill.Scalar", "aten.mul.Tensor",  "aten.sub.Tensor", "aten.where.self"};

class Masks {
 public:
  explicit Masks(const Graph& graph) : graph_(graph), producers_(graph) {}

  Mask kind(int mask, const Size& queries, const Size& keys) const {
    while (const Node* expansion = producers_.of(mask, "aten.expand")) mask = expansion->operand("self");
    const Value& value = graph_.values[mask];
    if (!value.constant) return always_true(mask) ? Mask::Open : Mask::Other;
    if (follows(*value.constant, [](std::int64_t /*index*/) { return true; })) return Mask::Open;
    const Shape& shape = value.shape;
    if (shape.size() < 2 || queries != keys || shape.back() != keys || shape.end()[-2] != keys) return Mask::Other;
    const auto is_past = [side = keys.value()](std::int64_t index) { return index % side <= index / side % side; };
    return follows(*value.constant, is_past) ? Mask::Causal : Mask::Other;
  }

  // Whether each query sees the same keys, as under the mask that transformers makes for a padded batch.
  bool has_equal_rows(int mask) const {
    const Value& value = graph_.values[mask];
    if (value.shape.size() < 2 || value.shape.end()[-2] == 1 || always_true(mask)) return true;
    if (value.constant) return follows(*value.constant, [](std::int64_t /*index*/) { return true; });
    const Node* node = producers_.of(mask);
    if (node == nullptr || std::ranges::find(kRowByRow, node->op) == kRowByRow.end()) return false;
    return std::ranges::all_of(node->inputs(), [&](int input) { return has_equal_rows(input); });
  }

 private:
  // Whether the mask leaves alone just the scores that are `seen`, and hides the others.
  template <class Seen>
  static bool follows(const Weights& mask, const Seen& seen) {
    const bool flags = mask.dtype() == DType::Bool;
    const double shown = flags ? 1 : 0;
    const double hidden = flags ? 0 : -std::numeric_limits<double>::infinity();
    for (std::int64_t index = 0; index < mask.count(); ++index) {
      if (mask.at(index).real() != (seen(index) ? shown : hidden)) return false;
    }
    return true;
  }

  // Such as arange(length) >= 0, which is how transformers writes a mask that hides nothing.
  bool always_true(int value) const {
    const Node* comparison = producers_.of(value, "aten.ge.Scalar");
    return comparison != nullptr && is_integer(*comparison, "other", 0) && counts_up(comparison->operand("self"));
  }

  // Whether all elements come from an int64 range that starts at 0.
  bool counts_up(int value) const {
    const Node* node = producers_.of(value);
    if (node == nullptr || graph_.values[value].dtype != DType::Int64) return false;
    if (node->op == "aten.arange") return true;
    if (node->op == "aten.arange.start_step") return is_integer(*node, "start", 0) && is_integer(*node, "step", 1);
    const bool keeps = node->op == "aten.unsqueeze" || node->op == "aten.slice.Tensor" || node->op == "aten.view" ||
                       (node->op == "aten.add.Tensor" && is_integer(*node, "other", 0));
    return keeps && counts_up(node->operand("self"));
  }

  const Graph& graph_;
  Producers producers_;
};

// TensorRT then makes and reads one row instead of a square.
void keep_one_row(Graph& graph) {
  std::map<int, int> rows;
  std::vector<Node> nodes;
  const Masks masks(graph);
  for (Node node : graph.nodes) {
    const int mask = node.op == kAttention ? node.operand("attn_mask") : kNoValue;
    Value row = mask == kNoValue ? Value{} : graph.values[mask];
    const Size count = row.shape.size() < 2 ? 1 : row.shape.end()[-2];
    if (count != 1 && count.bounds(graph.ranges).low > 0 && !row.constant && masks.has_equal_rows(mask)) {
      if (!rows.contains(mask)) {
        row.shape.end()[-2] = 1;
        rows[mask] = graph.add(row);
        nodes.push_back({"aten.slice.Tensor",
                         {{"self", {ValueRef{mask}}},
                          {"dim", {Size(-2)}},
                          {"start", {Size(0)}},
                          {"end", {Size(1)}},
                          {"step", {Size(1)}}},
                         {rows[mask]},
                         node.origin,
                         ""});
      }
      node.set("attn_mask", {ValueRef{rows[mask]}});
    }
    nodes.push_back(std::move(node));
  }
  graph.nodes = std::move(nodes);
}

}  // namespace

void drop_needless_masks(Graph& graph) {
  const Masks masks(graph);
  std::map<std::tuple<int, std::string, std::string>, Mask> kinds;
  for (Node& node : graph.nodes) {
    const int mask = node.op == kAttention ? node.operand("attn_mask") : kNoValue;
    if (mask == kNoValue) continue;
    const auto length = [&](std::string_view name) { return graph.values[node.operand(name)].shape.end()[-2]; };
    // Layers share one mask, which may be large.
    const auto [entry, is_new] = kinds.try_emplace({mask, length("query").str(), length("key").str()});
    if (is_new) entry->second = masks.kind(mask, length("query"), length("key"));
    const Mask kind = entry->second;
    if (kind == Mask::Other) continue;
    node.set("attn_mask", {});
    if (kind == Mask::Causal) node.set("is_causal", {true});
  }
  keep_one_row(graph);
}

}  // namespace trtcore::graph
