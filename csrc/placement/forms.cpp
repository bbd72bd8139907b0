#include "placement/forms.h"

#include <algorithm>

#include "placement/products.h"

namespace trtcore::placement {
namespace {

using graph::Graph;
using graph::kNoValue;
using graph::Node;

std::vector<Form> all_forms() {
  std::vector<Form> forms;
  for (const auto family : {attention_forms, product_forms, convolution_forms, image_forms, recurrent_forms}) {
    std::ranges::copy(family(), std::back_inserter(forms));
  }
  return forms;
}

}  // namespace

std::vector<const Form*> forms_for(const Graph& graph, const Node& node) {
  if (node.outputs.empty()) return {};
  const DType dtype = graph.values[node.outputs.front()].dtype;
  const auto fits = [&](int id) {
    const graph::Value& value = graph.values[id];
    const bool may_differ = id == node.operand("attn_mask") || is_quantized_layer(node);
    return volume(value.shape) != 0 && (value.dtype == dtype || may_differ);
  };
  if (!is_float(dtype) || !fits(node.outputs.front()) || !std::ranges::all_of(node.inputs(), fits)) return {};
  static const std::vector<Form> forms = all_forms();
  std::vector<const Form*> found;
  for (const Form& form : forms) {
    if (form.fits(graph, node)) found.push_back(&form);
  }
  return found;
}

Ints shape_of(const Graph& graph, const Node& node, std::string_view name) {
  return values(graph.values[node.operand(name)].shape);
}

std::int64_t product_of(const Ints& sizes, std::ptrdiff_t first) {
  return volume({sizes.begin() + first, sizes.end()}).value();
}

bool is_constant(const Graph& graph, int id) { return id == kNoValue || graph.values[id].constant; }

bool never(const Graph& /*graph*/, const Node& /*node*/, const Node& /*activation*/) { return false; }

bool has_kernel_activation(const Graph& graph, const Node& node, const Node& activation) {
  if (activation.op == "aten.gelu") return is_half(graph.values[node.outputs.front()].dtype);
  const std::string name = activation_name(&activation);
  return name == "relu" || name == "relu6" || name == "silu" || name == "hardswish";
}

int as_floats(Rewriter& rewriter, int id, const Order& order) {
  if (id == kNoValue) return id;
  const graph::Value given = rewriter.value(id);
  const Weights wide = given.constant.value_or(Weights::owning({})).to(DType::Float32);
  return rewriter.dense_operand(rewriter.constant(wide, values(given.shape)), order);
}

std::string activation_name(const Node* node) {
  if (node == nullptr) return {};
  if (node->op == "aten.hardtanh")
    return is_number(*node, "min_val", 0) && is_number(*node, "max_val", 6) ? "relu6" : "";
  if (node->op == "aten.gelu")
    return std::get<std::string>(node->argument("approximate")->value) == "tanh" ? "gelu" : "exact_gelu";
  return node->op.substr(node->op.find('.') + 1);
}

}  // namespace trtcore::placement
