// The forms of attention.
#include "graph/patterns.h"
#include "graph/precision.h"
#include "placement/forms.h"
#include "placement/written_attention.h"

namespace trtcore::placement {
namespace {

using graph::Graph;
using graph::kNoValue;
using graph::Node;

Order heads_last() { return {0, 2, 1, 3}; }

bool is_attention(const Graph& graph, const Node& node) {
  if (node.op != graph::kAttention || node.argument(graph::kNarrowMask) != nullptr) return false;
  const Ints query = shape_of(graph, node, "query");
  const auto fits = [&](std::string_view name) {
    const Ints other = shape_of(graph, node, name);
    return other.size() == 4 && other[0] == query[0] && (other[1] == query[1] || flag(node, "enable_gqa"));
  };
  const int mask = node.operand("attn_mask");
  if (mask == kNoValue) return query.size() == 4 && fits("key") && fits("value");
  const DType type = graph.values[mask].dtype;
  return query.size() == 4 && fits("key") && fits("value") && !flag(node, "is_causal") &&
         (type == DType::Bool || type == graph.values[node.outputs.front()].dtype);
}

// Keys or values as they were before the model repeated each head for a group of queries.
std::optional<View> without_repeated_heads(View view) {
  std::vector<Run>& heads = view.axes[1];
  if (heads.empty() || heads.back().stride != 0) return std::nullopt;
  heads.pop_back();
  const auto strides = view.strides();
  return strides && strides->back() == 1 && view.is_aligned() ? std::optional(view) : std::nullopt;
}

void write_attention(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  // The result is stored as the queries are, and the product after it wants the heads side by side.
  const auto has_heads_last = [](const Ints& strides) { return strides[3] == 1 && strides[1] <= strides[2]; };
  const auto has_rows = [](const Ints& strides) { return strides.back() == 1; };
  const int result = node.outputs.front();
  Node call = node;
  call.set("query", ref(rewriter.strided_operand(node.operand("query"), heads_last(), has_heads_last)));
  const auto key = without_repeated_heads(rewriter.view(node.operand("key")));
  const auto value = without_repeated_heads(rewriter.view(node.operand("value")));
  // Only PyTorch's kernels for half types and no mask are sure to take groups of heads.
  const bool takes_groups = is_half(rewriter.value(result).dtype) && node.operand("attn_mask") == kNoValue;
  if (takes_groups && key && value && key->shape()[1] == value->shape()[1]) {
    call.set("key", ref(rewriter.read(*key)));
    call.set("value", ref(rewriter.read(*value)));
    call.set("enable_gqa", {true});
  } else {
    for (const std::string_view name : {"key", "value"}) {
      call.set(name, ref(rewriter.strided_operand(node.operand(name), heads_last(), has_rows)));
    }
  }
  if (const int mask = node.operand("attn_mask"); mask != kNoValue) {
    const int bias = rewriter.as_bias(mask, rewriter.value(result).dtype);
    call.set("attn_mask", ref(rewriter.strided_operand(bias, row_major(4), has_rows)));
  }
  const Ints shape = rewriter.shape(result);
  const int heads = rewriter.call(call.op, call.arguments, result, shape);
  const int moved = rewriter.call("aten.permute", {{"self", ref(heads)}, {"dims", list(heads_last())}}, result,
                                  permuted(shape, heads_last()));
  // The base has the heads and their elements in one axis, as a product's operand does.
  const int rows = rewriter.add(rewriter.value(result).dtype, {shape[0], shape[2], shape[1] * shape[3]});
  rewriter.give(moved, rows, row_major(3));
  rewriter.define(result, rewriter.permuted(rewriter.reshaped(rows, permuted(shape, heads_last())), heads_last()));
}

void write_written_attention(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  const auto with_heads = [](Ints shape) {
    shape.insert(shape.begin(), 4 - shape.size(), 1);
    return shape;
  };
  Node call = node;
  call.op = graph::kAttention;
  for (const std::string_view name : {"query", "key", "value"}) {
    const int heads = rewriter.reshaped(node.operand(name), with_heads(rewriter.shape(node.operand(name))));
    call.set(name, ref(name == "key" ? rewriter.permuted(heads, {0, 1, 3, 2}) : heads));
  }
  const int result = node.outputs.front();
  call.outputs = {rewriter.add(rewriter.value(result).dtype, with_heads(rewriter.shape(result)))};
  write_attention(rewriter, call, nullptr);
  rewriter.define(result, call.outputs.front());
}

}  // namespace

std::vector<Form> attention_forms() {
  return {
      {"attention", is_attention, never,
       [](const Graph& graph, const Node& node) { return 2 * shape_of(graph, node, "key")[2]; }, write_attention},
      {"attention", [](const Graph&, const Node& node) { return node.op == kWrittenAttention; }, never,
       [](const Graph& graph, const Node& node) { return 2 * shape_of(graph, node, "key").back(); },
       write_written_attention},
  };
}

}  // namespace trtcore::placement
