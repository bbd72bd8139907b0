#include "placement/forms.h"

#include <algorithm>
#include <array>

#include "common/kernel_limits.h"
#include "graph/patterns.h"
#include "graph/precision.h"
#include "placement/written_attention.h"

namespace trtcore::placement {
namespace {

using graph::Graph;
using graph::kNoValue;
using graph::Node;

Order heads_last() { return {0, 2, 1, 3}; }
constexpr std::int64_t kTermsOfNorm = 8;

Ints shape_of(const Graph& graph, const Node& node, std::string_view name) {
  return values(graph.values[node.operand(name)].shape);
}

// Also true of None.
bool is_constant(const Graph& graph, int id) { return id == kNoValue || graph.values[id].constant; }

bool never(const Graph& /*graph*/, const Node& /*node*/, const Node& /*activation*/) { return false; }

// --- Products with a matrix of weights ---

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

// Whether cuBLAS applies the activation.
bool is_epilogue(const Graph& graph, const Node& node, const Node& activation) {
  const bool has_bias = node.operand(node.op == "aten.convolution" ? "bias" : factors_of(node).bias) != kNoValue;
  // On a CPU, PyTorch applies the exact GELU here, which only a half type rounds to the same.
  const bool is_gelu = activation.op == "aten.gelu" && is_half(graph.values[node.outputs.front()].dtype) &&
                       std::get<std::string>(activation.argument("approximate")->value) == "tanh";
  return has_bias && (is_gelu || activation.op == "aten.relu");
}

// `rows` is dense, and `weight` has the shape (terms, columns).
int multiply(Rewriter& rewriter, int rows, int weight, int bias, const Node* activation) {
  const Ints sides = rewriter.shape(weight);
  const std::int64_t count = volume(rewriter.value(rows).shape).value() / sides[0];
  const int matrix =
      rewriter.call("aten.view", {{"self", ref(rows)}, {"size", list({count, sides[0]})}}, rows, {count, sides[0]});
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

// Calls `product` with the operand as a stack of rows in the order of their storage, and the value for its result.
template <class Product>
void in_stored_order(Rewriter& rewriter, int operand, int result, const Product& product) {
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
  const int rows =
      rewriter.reshaped(rewriter.permuted(rewriter.reshaped(operand, sizes), order), {1, count, sizes.back()});
  sizes.back() = rewriter.shape(result).back();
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

// A constant argument as trtcore's kernels take it, or None.
int as_floats(Rewriter& rewriter, int id, const Order& order) {
  if (id == kNoValue) return id;
  const graph::Value given = rewriter.value(id);
  const Weights wide = given.constant.value_or(Weights::owning({})).to(DType::Float32);
  return rewriter.dense_operand(rewriter.constant(wide, values(given.shape)), order);
}

// The name by which trtcore's kernels know an activation, or "".
std::string activation_name(const Node* node) {
  if (node == nullptr) return {};
  if (node->op == "aten.hardtanh")
    return is_number(*node, "min_val", 0) && is_number(*node, "max_val", 6) ? "relu6" : "";
  return node->op.substr(node->op.find('.') + 1);
}

bool is_quantized_layer(const Node& node) {
  return node.op == graph::kQuantizedLinear || node.op == graph::kLinearOfQuantizedWeights;
}

bool is_quantized_product(const Graph& graph, const Node& node) {
  if (node.op != graph::kQuantizedLinear || node.operand("zero") != kNoValue) return false;
  const graph::Value& input = graph.values[node.operand("input")];
  const Ints sides = shape_of(graph, node, "weight");
  const int bias = node.operand("bias");
  return input.dtype == graph.values[node.outputs.front()].dtype && is_constant(graph, bias) &&
         (bias == kNoValue || graph.values[bias].shape == Shape{sides[0]}) &&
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
        {"activation", {activation_name(activation)}}};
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

// --- Attention ---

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

// --- Images ---

bool is_convolution(const Graph& graph, const Node& node) {
  return node.op == "aten.convolution" && !flag(node, "transposed") && shape_of(graph, node, "input").size() == 4 &&
         is_constant(graph, node.operand("weight")) && is_constant(graph, node.operand("bias"));
}

bool is_pointwise_convolution(const Graph& graph, const Node& node) {
  if (!is_convolution(graph, node)) return false;
  const Ints kernel = shape_of(graph, node, "weight");
  return kernel[2] * kernel[3] == 1 && integer(node, "groups") == 1 && integers(node, "stride", 2) == Ints{1, 1} &&
         integers(node, "padding", 2) == Ints{0, 0};
}

void write_pointwise_convolution(Rewriter& rewriter, const Node& node, const Node* activation) {
  const Ints kernel = rewriter.shape(node.operand("weight"));
  const int matrix = rewriter.dense_operand(rewriter.reshaped(node.operand("weight"), {kernel[0], kernel[1]}), {0, 1});
  const int weight = transposed(rewriter, matrix);
  const int pixels = rewriter.dense_operand(node.operand("input"), channels_last());
  rewriter.give(multiply(rewriter, pixels, weight, node.operand("bias"), activation), node.outputs.front(),
                channels_last());
}

// cuDNN has no such kernel for bfloat16.
bool is_relu_of_cudnn(const Graph& graph, const Node& node, const Node& activation) {
  return activation.op == "aten.relu" && graph.values[node.outputs.front()].dtype != DType::BFloat16 &&
         node.operand("bias") != kNoValue;
}

// With no ReLU, PyTorch would add the bias in a slow kernel of its own, so the next engine adds it.
void write_convolution(Rewriter& rewriter, const Node& node, const Node* activation) {
  const auto moved = [&](int id, const Order& order) {
    return rewriter.call("aten.permute", {{"self", ref(id)}, {"dims", list(order)}}, id,
                         permuted(rewriter.shape(id), order));
  };
  const int result = node.outputs.front();
  const Ints shape = rewriter.shape(result);
  Node call = node;
  for (const std::string_view name : {"input", "weight"}) {
    call.set(name, ref(moved(rewriter.dense_operand(node.operand(name), channels_last()), inverse(channels_last()))));
  }
  const int bias = activation == nullptr ? node.operand("bias") : kNoValue;
  call.set("bias", ref(activation == nullptr ? kNoValue : rewriter.dense_operand(node.operand("bias"), {0})));
  if (activation != nullptr) {
    call.op = "trtcore.convolution_relu";
    for (const std::string_view name : {"stride", "padding", "dilation"}) call.set(name, list(integers(node, name, 2)));
    std::erase_if(call.arguments,
                  [](const auto& each) { return each.first == "transposed" || each.first == "output_padding"; });
  }
  const int sums = bias == kNoValue ? result : rewriter.add(rewriter.value(result).dtype, shape);
  rewriter.give(moved(rewriter.call(call.op, call.arguments, result, shape), channels_last()), sums, channels_last());
  if (bias == kNoValue) return;
  rewriter.end_task();
  const Arguments terms{
      {"self", ref(sums)}, {"other", ref(rewriter.reshaped(bias, {shape[1], 1, 1}))}, {"alpha", {Size(1)}}};
  rewriter.keep({"aten.add.Tensor", terms, {result}, node.origin, {}});
}

bool is_depthwise(const Graph& graph, const Node& node) {
  if (!is_convolution(graph, node)) return false;
  const Ints kernel = shape_of(graph, node, "weight");
  return kernel[1] == 1 && kernel[0] == integer(node, "groups") && integers(node, "dilation", 2) == Ints{1, 1} &&
         has_window_kernel(shape_of(graph, node, "input"), {kernel[2], kernel[3]}, integers(node, "stride", 2));
}

bool has_kernel_activation(const Graph& /*graph*/, const Node& /*node*/, const Node& activation) {
  const std::string name = activation_name(&activation);
  return name == "relu" || name == "relu6" || name == "silu" || name == "hardswish";
}

void write_depthwise(Rewriter& rewriter, const Node& node, const Node* activation) {
  const int result = node.outputs.front();
  const Arguments arguments{{"input", ref(rewriter.dense_operand(node.operand("input"), channels_last()))},
                            {"weight", ref(as_floats(rewriter, node.operand("weight"), {1, 2, 3, 0}))},
                            {"bias", ref(as_floats(rewriter, node.operand("bias"), {0}))},
                            {"stride", list(integers(node, "stride", 2))},
                            {"padding", list(integers(node, "padding", 2))},
                            {"activation", {activation_name(activation)}}};
  const Ints shape = permuted(rewriter.shape(result), channels_last());
  rewriter.give(rewriter.call("trtcore.depthwise_convolution", arguments, result, shape), result, channels_last());
}

bool is_group_norm(const Graph& graph, const Node& node) {
  return node.op == "aten.native_group_norm" && shape_of(graph, node, "input").size() == 4 &&
         is_constant(graph, node.operand("weight")) && is_constant(graph, node.operand("bias")) &&
         has_group_norm_kernel(shape_of(graph, node, "input"));
}

void write_group_norm(Rewriter& rewriter, const Node& node, const Node* activation) {
  const int result = node.outputs.front();
  const Arguments arguments{{"input", ref(rewriter.dense_operand(node.operand("input"), channels_last()))},
                            {"weight", ref(as_floats(rewriter, node.operand("weight"), {0}))},
                            {"bias", ref(as_floats(rewriter, node.operand("bias"), {0}))},
                            {"groups", *node.argument("group")},
                            {"eps", *node.argument("eps")},
                            {"activation", {activation_name(activation)}}};
  const Ints shape = permuted(rewriter.shape(result), channels_last());
  rewriter.give(rewriter.call("trtcore.group_norm", arguments, result, shape), result, channels_last());
}

Ints pooling_stride(const Node& node) {
  const Ints stride = integers(node, "stride", 2);
  return stride.empty() ? integers(node, "kernel_size", 2) : stride;
}

bool is_max_pooling(const Graph& graph, const Node& node) {
  return node.op == "aten.max_pool2d" && shape_of(graph, node, "self").size() == 4 &&
         integers(node, "dilation", 2) == Ints{1, 1} &&
         has_window_kernel(shape_of(graph, node, "self"), integers(node, "kernel_size", 2), pooling_stride(node));
}

void write_max_pooling(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  const int result = node.outputs.front();
  const Ints shape = permuted(rewriter.shape(result), channels_last());
  const Arguments arguments{{"input", ref(rewriter.dense_operand(node.operand("self"), channels_last()))},
                            {"size", list(integers(node, "kernel_size", 2))},
                            {"stride", list(pooling_stride(node))},
                            {"padding", list(integers(node, "padding", 2))},
                            {"output_size", list({shape[1], shape[2]})}};
  rewriter.give(rewriter.call("trtcore.max_pool", arguments, result, shape), result, channels_last());
}

// --- Recurrent layers ---

bool is_recurrent(const Graph& graph, const Node& node) {
  const bool is_layer = node.op == "aten.lstm.input" || node.op == "aten.gru.input" ||
                        node.op == "aten.rnn_tanh.input" || node.op == "aten.rnn_relu.input";
  return is_layer && std::ranges::all_of(operands(node, "params"), [&](int id) { return is_constant(graph, id); });
}

// cuDNN would copy the parameters in every call unless they lie in one buffer, with the matrices before the biases.
std::vector<int> in_one_buffer(Rewriter& rewriter, std::vector<int> parameters) {
  Order order = row_major(parameters.size());
  std::ranges::stable_partition(order, [&](int at) { return rewriter.shape(parameters[at]).size() == 2; });
  std::vector<Weights> parts;
  for (const int at : order) parts.push_back(rewriter.value(parameters[at]).constant.value_or(Weights::owning({})));
  const Weights joined = Weights::joined(parts);
  const int buffer = rewriter.constant(joined, {joined.count()});
  std::int64_t start = 0;
  for (const int at : order) {
    const Ints shape = rewriter.shape(parameters[at]);
    parameters[at] = rewriter.read({buffer, start, View::whole(buffer, shape, row_major(shape.size())).axes});
    start += volume(to_shape(shape)).value();
  }
  return parameters;
}

void write_recurrent(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  const Order steps_first = flag(node, "batch_first") ? Order{1, 0, 2} : row_major(3);
  const auto state = [&](int id) { return rewriter.dense_operand(id, row_major(3)); };
  Node call = node;
  call.set("input",
           ref(rewriter.strided_operand(node.operand("input"), steps_first, [](const Ints&) { return true; })));
  if (node.operand("hx") != kNoValue) {
    call.set("hx", ref(state(node.operand("hx"))));
  } else {
    std::vector<int> states = operands(node, "hx");
    std::ranges::transform(states, states.begin(), state);
    call.set("hx", refs(states));
  }
  call.set("params", refs(in_one_buffer(rewriter, operands(node, "params"))));
  call.set("train", {false});
  for (int& id : call.outputs) id = rewriter.add(rewriter.value(id).dtype, rewriter.shape(id));
  rewriter.call(call);
  const int steps = call.outputs.front();
  const Ints shape = permuted(rewriter.shape(steps), steps_first);
  const int moved = rewriter.call("aten.permute", {{"self", ref(steps)}, {"dims", list(steps_first)}}, steps, shape);
  rewriter.give(moved, node.outputs.front(), steps_first);
  for (std::size_t at = 1; at < node.outputs.size(); ++at)
    rewriter.give(call.outputs[at], node.outputs[at], row_major(3));
}

std::int64_t row_terms(const Graph& graph, const Node& node) { return shape_of(graph, node, "input").back(); }

std::int64_t window_terms(const Graph& graph, const Node& node) {
  const Ints kernel = shape_of(graph, node, "weight");
  return kernel[1] * kernel[2] * kernel[3];
}

constexpr std::array<Form, 11> kForms{{
    {"attention", is_attention, never,
     [](const Graph& graph, const Node& node) { return 2 * shape_of(graph, node, "key")[2]; }, write_attention},
    {"attention", [](const Graph&, const Node& node) { return node.op == kWrittenAttention; }, never,
     [](const Graph& graph, const Node& node) { return 2 * shape_of(graph, node, "key").back(); },
     write_written_attention},
    {"product", is_product, is_epilogue,
     [](const Graph& graph, const Node& node) { return shape_of(graph, node, factors_of(node).rows).back(); },
     write_product},
    {"quantized", is_quantized_product, is_quantized_epilogue, row_terms, write_quantized_product},
    {"quantized", is_product_of_quantized_weights, never, row_terms, write_product_of_quantized_weights},
    {"convolution", is_pointwise_convolution, is_epilogue, window_terms, write_pointwise_convolution},
    {"depthwise", is_depthwise, has_kernel_activation, window_terms, write_depthwise},
    {"norm", is_group_norm, has_kernel_activation, [](const Graph&, const Node&) { return kTermsOfNorm; },
     write_group_norm},
    {"convolution", is_convolution, is_relu_of_cudnn, window_terms, write_convolution, true},
    {"pooling", is_max_pooling, never,
     [](const Graph&, const Node& node) { return volume(to_shape(integers(node, "kernel_size", 2))).value(); },
     write_max_pooling},
    {"recurrent", is_recurrent, never,
     [](const Graph& graph, const Node& node) {
       return volume(graph.values[operands(node, "params").at(1)].shape).value() /
              graph.values[node.outputs[1]].shape.back().value();
     },
     write_recurrent},
}};

}  // namespace

bool is_product_of_quantized_weights(const Graph& graph, const Node& node) {
  if (node.op != graph::kLinearOfQuantizedWeights) return false;
  const graph::Value& input = graph.values[node.operand("input")];
  const Ints blocks = shape_of(graph, node, "scale");
  const int bias = node.operand("bias");
  return input.dtype == graph.values[node.outputs.front()].dtype && !input.constant && is_constant(graph, bias) &&
         (bias == kNoValue || graph.values[bias].shape == Shape{blocks[0]}) &&
         has_kernel_for_weights(input.dtype, graph.values[node.operand("weight")].dtype, blocks[0],
                                input.shape.back().value(), blocks[1]);
}

const Form* form_for(const Graph& graph, const Node& node) {
  if (node.outputs.empty()) return nullptr;
  const DType dtype = graph.values[node.outputs.front()].dtype;
  const auto fits = [&](int id) {
    const graph::Value& value = graph.values[id];
    const bool may_differ = id == node.operand("attn_mask") || is_quantized_layer(node);
    return volume(value.shape) != 0 && (value.dtype == dtype || may_differ);
  };
  if (!is_float(dtype) || !fits(node.outputs.front()) || !std::ranges::all_of(node.inputs(), fits)) return nullptr;
  const auto* found = std::ranges::find_if(kForms, [&](const Form& form) { return form.fits(graph, node); });
  return found != kForms.end() ? &*found : nullptr;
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

}  // namespace trtcore::placement
