#include "placement/products.h"

#include <algorithm>

#include "common/kernel_limits.h"
#include "graph/patterns.h"
#include "graph/precision.h"

namespace trtcore::placement {
namespace {

using graph::Graph;
using graph::kNoValue;
using graph::Node;

// The names of a product's arguments.
struct Factors {
  std::string_view rows;
  std::string_view weight;
  std::string_view bias;
};

Factors factors_of(const Node& node) {
  if (node.op == "aten.linear") return {"input", "weight", "bias"};
  if (node.op == "aten.addmm") return {"mat1", "mat2", "self"};
  return {"self", node.op == "aten.mm" ? "mat2" : "other", ""};
}

int bias_of(const Node& node) { return node.operand(node.op == "aten.convolution" ? "bias" : factors_of(node).bias); }

bool is_product(const Graph& graph, const Node& node) {
  if (node.op != "aten.linear" && node.op != "aten.addmm" && node.op != "aten.mm" && node.op != "aten.matmul") {
    return false;
  }
  if (node.op == "aten.addmm" && !(is_number(node, "alpha", 1) && is_number(node, "beta", 1))) return false;
  const auto [rows, weight, bias] = factors_of(node);
  const Shape columns{
      graph.values[node.outputs.front()].shape.empty() ? 0 : graph.values[node.outputs.front()].shape.back()};
  return shape_of(graph, node, weight).size() == 2 && is_constant(graph, node.operand(weight)) &&
         (node.operand(bias) == kNoValue || graph.values[node.operand(bias)].shape == columns);
}

// Calls `product` with the operand as a stack of rows in the order of their storage, and the value for its result. The
// rows of `residual` are put in that order too.
template <class Product>
void in_stored_order(Rewriter& rewriter, int operand, int result, const Product& product, int* residual = nullptr) {
  const View view = rewriter.view(operand);
  std::vector<Run> runs;
  for (std::size_t axis = 0; axis + 1 < view.axes.size(); ++axis)
    std::ranges::copy(view.axes[axis], std::back_inserter(runs));
  Order order = row_major(runs.size());
  std::ranges::stable_sort(order, std::greater(), [&](int at) { return runs[at].stride; });
  Ints sizes;
  for (const Run& run : runs) sizes.push_back(run.size);
  const std::int64_t count = volume(to_shape(sizes)).value();
  order.push_back(static_cast<int>(runs.size()));
  sizes.push_back(rewriter.shape(operand).back());
  const auto stacked = [&](int id) {
    return rewriter.reshaped(rewriter.permuted(rewriter.reshaped(id, sizes), order), {1, count, sizes.back()});
  };
  const int rows = stacked(operand);
  sizes.back() = rewriter.shape(result).back();
  if (residual != nullptr && *residual != kNoValue) *residual = stacked(*residual);
  const int stack = rewriter.add(rewriter.value(result).dtype, {1, count, sizes.back()});
  product(rows, stack);
  rewriter.define(result, rewriter.permuted(rewriter.reshaped(stack, permuted(sizes, order)), inverse(order)));
}

void write_product(Rewriter& rewriter, const Node& node, const Node* activation) {
  const Factors names = factors_of(node);
  in_stored_order(rewriter, node.operand(names.rows), node.outputs.front(), [&](int rows, int stack) {
    const int stored = rewriter.dense_operand(node.operand(names.weight), {0, 1});
    const int weight = node.op == "aten.linear" ? transposed(rewriter, stored) : stored;
    const int dense = rewriter.dense_operand(rows, row_major(3));
    rewriter.give(multiply(rewriter, dense, weight, node.operand(names.bias), activation), stack, row_major(3));
  });
}

std::int64_t product_terms(const Graph& graph, const Node& node) {
  return shape_of(graph, node, factors_of(node).rows).back();
}

bool is_fused_product(const Graph& graph, const Node& node) {
  return is_product(graph, node) &&
         fits_fused_kernel(graph, node, graph.values[node.outputs.front()].shape.back().value(),
                           product_terms(graph, node));
}

void write_fused_product(Rewriter& rewriter, const Node& node, const Node* activation) {
  const Factors names = factors_of(node);
  int residual = node.operand("residual");
  const auto product = [&](int rows, int stack) {
    const int weight =
        rewriter.dense_operand(node.operand(names.weight), node.op == "aten.linear" ? Order{0, 1} : Order{1, 0});
    const auto dense = [&](int id) { return id != kNoValue ? rewriter.dense_operand(id, row_major(3)) : id; };
    rewriter.give(multiply_fused(rewriter, dense(rows), weight, node.operand(names.bias), dense(residual), activation),
                  stack, row_major(3));
  };
  in_stored_order(rewriter, node.operand(names.rows), node.outputs.front(), product, &residual);
}

int as_matrix(Rewriter& rewriter, int dense, std::int64_t width) {
  const Ints sides{volume(rewriter.value(dense).shape).value() / width, width};
  return rewriter.call("aten.view", {{"self", ref(dense)}, {"size", list(sides)}}, dense, sides);
}

// Whether a quantised layer gives the type that it takes, and has no bias but a constant for each of its columns.
bool has_plain_result(const Graph& graph, const Node& node) {
  const graph::Value& result = graph.values[node.outputs.front()];
  const int bias = node.operand("bias");
  return graph.values[node.operand("input")].dtype == result.dtype && is_constant(graph, bias) &&
         (bias == kNoValue || graph.values[bias].shape == Shape{result.shape.back()});
}

bool is_quantized_product(const Graph& graph, const Node& node) {
  if (node.op != graph::kQuantizedLinear || node.operand("zero") != kNoValue) return false;
  const graph::Value& input = graph.values[node.operand("input")];
  const Ints sides = shape_of(graph, node, "weight");
  return has_plain_result(graph, node) &&
         has_quantized_kernel(input.dtype, graph.values[node.operand("weight")].dtype,
                              volume(input.shape).value() / sides[1], sides[0], sides[1]);
}

// The two forms of GELU differ by far less than the rounding to 8 bits.
bool is_quantized_epilogue(const Graph& /*graph*/, const Node& /*node*/, const Node& activation) {
  return activation.op == "aten.relu" || activation.op == "aten.gelu";
}

void write_quantized_product(Rewriter& rewriter, const Node& node, const Node* activation) {
  in_stored_order(rewriter, node.operand("input"), node.outputs.front(), [&](int rows, int stack) {
    const Ints sides = rewriter.shape(node.operand("weight"));
    const std::int64_t count = rewriter.shape(rows)[1];
    const int step = node.operand("step");
    const std::optional<Weights> own_step = step != kNoValue ? rewriter.value(step).constant : std::nullopt;
    const Arguments arguments{
        {"input", ref(rewriter.dense_operand(rewriter.reshaped(rows, {count, sides[1]}), {0, 1}))},
        {"weight", ref(node.operand("weight"))},
        {"scale", ref(node.operand("scale"))},
        {"bias", ref(as_floats(rewriter, node.operand("bias"), {0}))},
        {"smoothing", ref(node.operand("smoothing"))},
        {"step", {own_step ? own_step->at(0).real() : 0.0}},
        {"activation", {activation_name(activation) == "exact_gelu" ? "gelu" : activation_name(activation)}}};
    rewriter.give(rewriter.call(node.op, arguments, stack, {count, sides[0]}), stack, row_major(3));
  });
}

void write_product_of_quantized_weights(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  in_stored_order(rewriter, node.operand("input"), node.outputs.front(), [&](int rows, int stack) {
    Node product = node;
    product.set("input", ref(rewriter.dense_operand(rows, row_major(3))));
    rewriter.give(rewriter.call(node.op, product.arguments, stack, rewriter.shape(stack)), stack, row_major(3));
  });
}

std::int64_t row_terms(const Graph& graph, const Node& node) { return shape_of(graph, node, "input").back(); }

}  // namespace

bool is_epilogue(const Graph& graph, const Node& node, const Node& activation) {
  const bool has_bias = bias_of(node) != kNoValue;
  // On a CPU, PyTorch applies the exact GELU here, which only a half type rounds to the same.
  const bool is_gelu = activation_name(&activation) == "gelu" && is_half(graph.values[node.outputs.front()].dtype);
  return has_bias && (is_gelu || activation.op == "aten.relu");
}

int multiply(Rewriter& rewriter, int rows, int weight, int bias, const Node* activation) {
  const Ints sides = rewriter.shape(weight);
  const int matrix = as_matrix(rewriter, rows, sides[0]);
  const std::int64_t count = rewriter.shape(matrix)[0];
  if (bias == kNoValue)
    return rewriter.call("aten.mm", {{"self", ref(matrix)}, {"mat2", ref(weight)}}, rows, {count, sides[1]});
  Arguments arguments{{"self", ref(rewriter.dense_operand(bias, {0}))}, {"mat1", ref(matrix)}, {"mat2", ref(weight)}};
  if (activation != nullptr) arguments.emplace_back("use_gelu", graph::Argument{activation->op == "aten.gelu"});
  return rewriter.call(activation != nullptr ? "aten._addmm_activation" : "aten.addmm", arguments, rows,
                       {count, sides[1]});
}

int transposed(Rewriter& rewriter, int matrix) {
  const Ints sides = rewriter.shape(matrix);
  return rewriter.call("aten.t", {{"self", ref(matrix)}}, matrix, {sides[1], sides[0]});
}

bool fits_fused_kernel(const Graph& graph, const Node& node, std::int64_t columns, std::int64_t terms) {
  const graph::Value& result = graph.values[node.outputs.front()];
  return has_fused_kernel(result.dtype, volume(result.shape).value() / columns, columns, terms) &&
         is_constant(graph, bias_of(node));
}

int multiply_fused(Rewriter& rewriter, int rows, int weight, int bias, int residual, const Node* activation) {
  const Ints sides = rewriter.shape(weight);
  const int matrix = as_matrix(rewriter, rows, sides[1]);
  const Arguments arguments{
      {"input", ref(matrix)},
      {"weight", ref(weight)},
      {"bias", ref(as_floats(rewriter, bias, {0}))},
      {"residual", ref(residual != kNoValue ? as_matrix(rewriter, residual, sides[0]) : residual)},
      {"activation", {activation_name(activation)}}};
  return rewriter.call("trtcore.fused_linear", arguments, rows, {rewriter.shape(matrix)[0], sides[0]});
}

bool is_quantized_layer(const Node& node) {
  return node.op == graph::kQuantizedLinear || node.op == graph::kLinearOfQuantizedWeights;
}

bool is_product_of_quantized_weights(const Graph& graph, const Node& node) {
  if (node.op != graph::kLinearOfQuantizedWeights) return false;
  const graph::Value& input = graph.values[node.operand("input")];
  const Ints blocks = shape_of(graph, node, "scale");
  return has_plain_result(graph, node) && !input.constant &&
         has_kernel_for_weights(input.dtype, graph.values[node.operand("weight")].dtype, blocks[0],
                                input.shape.back().value(), blocks[1]);
}

void keep_in_engine(Rewriter& rewriter, const Node& node) {
  const int operand = node.operand("input");
  const bool is_matrix =
      is_quantized_layer(node) || (node.op == "aten.linear" && rewriter.shape(node.operand("weight")).size() == 2);
  if (!is_matrix || volume(rewriter.value(operand).shape) == 0 || rewriter.view(operand).is_dense())
    return rewriter.keep(node);
  in_stored_order(rewriter, operand, node.outputs.front(), [&](int rows, int stack) {
    Node product = node;
    product.set("input", ref(rows));
    product.outputs = {stack};
    rewriter.keep(product);
  });
}

std::vector<Form> product_forms() {
  return {
      {"product", is_product, is_epilogue, product_terms, write_product},
      {"fused", is_fused_product, has_kernel_activation, product_terms, write_fused_product, false, true},
      {"quantized", is_quantized_product, is_quantized_epilogue, row_terms, write_quantized_product},
      {"quantized", is_product_of_quantized_weights, never, row_terms, write_product_of_quantized_weights},
  };
}

}  // namespace trtcore::placement
