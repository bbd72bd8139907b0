#include <limits>
#include <tuple>

#include "graph/passes.h"
#include "graph/patterns.h"

namespace trtcore::graph {
namespace {

enum class Mask : std::uint8_t { Other, Open, Causal };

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
}

}  // namespace trtcore::graph
