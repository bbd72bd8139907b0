#include "placement/written_attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "placement/arguments.h"
#include "placement/view.h"

namespace trtcore::placement {
namespace {

using graph::Node;

int right_operand(const Node& node) {
  if (node.op == "aten.matmul") return node.operand("other");
  return node.op == "aten.bmm" ? node.operand("mat2") : graph::kNoValue;
}

// What a node multiplies its operand by, if that is all that it does.
std::optional<double> factor_of(const Node& node) {
  if (node.op != "aten.mul.Tensor" && node.op != "aten.div.Tensor") return std::nullopt;
  const auto& other = node.argument("other")->value;
  if (!std::holds_alternative<double>(other) && !std::holds_alternative<Size>(other)) return std::nullopt;
  const double number =
      std::holds_alternative<double>(other) ? std::get<double>(other) : static_cast<double>(integer(node, "other"));
  return node.op == "aten.mul.Tensor" ? number : 1 / number;
}

}  // namespace

std::optional<WrittenAttention> written_attention(const graph::Graph& graph, const graph::Producers& producers,
                                                  const std::vector<int>& uses, const Node& product) {
  if (right_operand(product) == graph::kNoValue) return std::nullopt;
  const auto shape = [&](int id) -> const Shape& { return graph.values[id].shape; };
  const Shape& scores = shape(product.operand("self"));
  std::vector<const Node*> steps;
  bool has_softmax = false;
  double scale = 1;
  for (int id = product.operand("self"); steps.empty() || right_operand(*steps.back()) == graph::kNoValue;) {
    const Node* step = producers.of(id);
    if (step == nullptr || uses[id] != 1 || shape(id).empty() || shape(id).back() != scores.back()) return std::nullopt;
    steps.push_back(step);
    const bool keeps = is_reshape(*step) || (step->op == "aten._to_copy" && is_float(graph.values[id].dtype));
    if (const auto factor = has_softmax ? factor_of(*step) : std::nullopt) {
      scale *= *factor;
    } else if (step->op == "aten._softmax" && !has_softmax &&
               (is_number(*step, "dim", -1) || is_number(*step, "dim", std::ssize(shape(id)) - 1))) {
      has_softmax = true;
    } else if (!keeps && right_operand(*step) == graph::kNoValue) {
      return std::nullopt;
    }
    id = step->operand("self");
  }
  const int query = steps.back()->operand("self");
  const int key = right_operand(*steps.back());
  const int value = right_operand(product);
  const auto has_same_heads = [&](int id) {
    return shape(id).size() == scores.size() && std::equal(scores.begin(), scores.end() - 2, shape(id).begin());
  };
  const bool fits = has_softmax && scale > 0 && std::isfinite(scale) && (scores.size() == 3 || scores.size() == 4) &&
                    shape(steps.back()->outputs.front()) == scores &&
                    std::ranges::all_of(std::array{query, key, value}, has_same_heads);
  if (!fits) return std::nullopt;
  const Arguments arguments{{"query", ref(query)}, {"key", ref(key)}, {"value", ref(value)}, {"scale", {scale}}};
  return WrittenAttention{{std::string(kWrittenAttention), arguments, product.outputs, product.origin, {}}, steps};
}

}  // namespace trtcore::placement
