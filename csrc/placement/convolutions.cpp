// The forms of convolutions.
#include <algorithm>

#include "common/kernel_limits.h"
#include "placement/products.h"

namespace trtcore::placement {
namespace {

using graph::Graph;
using graph::kNoValue;
using graph::Node;

bool is_convolution(const Graph& graph, const Node& node) {
  return node.op == "aten.convolution" && is_constant(graph, node.operand("weight")) &&
         is_constant(graph, node.operand("bias")) &&
         shape_of(graph, node, "input").size() == shape_of(graph, node, "weight").size();
}

std::int64_t window_terms(const Graph& graph, const Node& node) {
  const Ints kernel = shape_of(graph, node, "weight");
  if (!flag(node, "transposed")) return product_of(kernel, 1);
  const std::int64_t places = product_of(kernel, 2) / product_of(integers(node, "stride", kernel.size() - 2));
  return kernel[0] / integer(node, "groups") * std::max<std::int64_t>(places, 1);
}

// Writes a convolution along one axis as one of an image that is one column wide, as an engine computes it. Only images
// cross a boundary with their channels last for free.
template <auto write>
void as_image(Rewriter& rewriter, const Node& node, const Node* activation) {
  const int result = node.outputs.front();
  if (rewriter.shape(result).size() != 3) return write(rewriter, node, activation);
  const auto with_column = [](Ints sizes, std::int64_t last) {
    sizes.push_back(last);
    return sizes;
  };
  Node image = node;
  for (const std::string_view name : {"input", "weight", "residual"}) {
    if (const int id = node.operand(name); id != kNoValue)
      image.set(name, ref(rewriter.reshaped(id, with_column(rewriter.shape(id), 1))));
  }
  for (const std::string_view name : {"stride", "dilation"})
    image.set(name, list(with_column(integers(node, name), 1)));
  for (const std::string_view name : {"padding", "output_padding"})
    image.set(name, list(with_column(integers(node, name), 0)));
  image.outputs = {rewriter.add(rewriter.value(result).dtype, with_column(rewriter.shape(result), 1))};
  write(rewriter, image, activation);
  rewriter.define(result, image.outputs.front());
}

bool is_pointwise_convolution(const Graph& graph, const Node& node) {
  return is_convolution(graph, node) && !flag(node, "transposed") && integer(node, "groups") == 1 &&
         product_of(shape_of(graph, node, "weight"), 2) == 1 && product_of(integers(node, "stride")) == 1 &&
         std::ranges::max(integers(node, "padding")) == 0;
}

int weight_matrix(Rewriter& rewriter, const Node& node) {
  const Ints kernel = rewriter.shape(node.operand("weight"));
  return rewriter.dense_operand(rewriter.reshaped(node.operand("weight"), {kernel[0], kernel[1]}), {0, 1});
}

void write_pointwise_convolution(Rewriter& rewriter, const Node& node, const Node* activation) {
  const Order order = channels_last(rewriter.shape(node.operand("input")).size());
  const int matrix = weight_matrix(rewriter, node);
  const int weight = transposed(rewriter, matrix);
  const int pixels = rewriter.dense_operand(node.operand("input"), order);
  rewriter.give(multiply(rewriter, pixels, weight, node.operand("bias"), activation), node.outputs.front(), order);
}

bool is_fused_convolution(const Graph& graph, const Node& node) {
  if (!is_pointwise_convolution(graph, node)) return false;
  const Ints kernel = shape_of(graph, node, "weight");
  return fits_fused_kernel(graph, node, kernel[0], kernel[1]);
}

void write_fused_convolution(Rewriter& rewriter, const Node& node, const Node* activation) {
  const Order order = channels_last(rewriter.shape(node.operand("input")).size());
  const int matrix = weight_matrix(rewriter, node);
  const auto pixels = [&](int id) { return id != kNoValue ? rewriter.dense_operand(id, order) : id; };
  const int input = pixels(node.operand("input"));
  const int residual = pixels(node.operand("residual"));
  rewriter.give(multiply_fused(rewriter, input, matrix, node.operand("bias"), residual, activation),
                node.outputs.front(), order);
}

bool is_first_convolution(const Graph& graph, const Node& node) {
  return is_convolution(graph, node) && !flag(node, "transposed") && product_of(integers(node, "dilation")) == 1 &&
         has_first_convolution_kernel(graph.values[node.outputs.front()].dtype, shape_of(graph, node, "input"),
                                      shape_of(graph, node, "weight"), integers(node, "stride", 2),
                                      integers(node, "padding", 2));
}

void write_first_convolution(Rewriter& rewriter, const Node& node, const Node* activation) {
  const int result = node.outputs.front();
  const Arguments arguments{{"input", ref(rewriter.dense_operand(node.operand("input"), row_major(4)))},
                            {"weight", ref(rewriter.dense_operand(node.operand("weight"), row_major(4)))},
                            {"bias", ref(as_floats(rewriter, node.operand("bias"), {0}))},
                            {"stride", list(integers(node, "stride", 2))},
                            {"padding", list(integers(node, "padding", 2))},
                            {"activation", {activation_name(activation)}}};
  const Ints shape = permuted(rewriter.shape(result), channels_last());
  rewriter.give(rewriter.call("trtcore.first_convolution", arguments, result, shape), result, channels_last());
}

bool is_last_convolution(const Graph& graph, const Node& node) {
  return is_convolution(graph, node) && !flag(node, "transposed") && product_of(integers(node, "dilation")) == 1 &&
         product_of(integers(node, "stride")) == 1 &&
         has_last_convolution_kernel(graph.values[node.outputs.front()].dtype, shape_of(graph, node, "input"),
                                     shape_of(graph, node, "weight"), integers(node, "padding", 2));
}

void write_last_convolution(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  const int result = node.outputs.front();
  const Arguments arguments{{"input", ref(rewriter.dense_operand(node.operand("input"), channels_last()))},
                            {"weight", ref(rewriter.dense_operand(node.operand("weight"), channels_last()))},
                            {"bias", ref(as_floats(rewriter, node.operand("bias"), {0}))},
                            {"padding", list(integers(node, "padding", 2))}};
  rewriter.give(rewriter.call("trtcore.last_convolution", arguments, result, rewriter.shape(result)), result,
                row_major(4));
}

// cuDNN has no such kernel for bfloat16.
bool is_relu_of_cudnn(const Graph& graph, const Node& node, const Node& activation) {
  return activation.op == "aten.relu" && graph.values[node.outputs.front()].dtype != DType::BFloat16 &&
         node.operand("bias") != kNoValue && !flag(node, "transposed");
}

// With no ReLU, PyTorch would add the bias in a slow kernel of its own, so the next engine adds it.
void write_convolution(Rewriter& rewriter, const Node& node, const Node* activation) {
  const auto moved = [&](int id, const Order& order) {
    return rewriter.call("aten.permute", {{"self", ref(id)}, {"dims", list(order)}}, id,
                         permuted(rewriter.shape(id), order));
  };
  const int result = node.outputs.front();
  const Ints shape = rewriter.shape(result);
  const Order layout = channels_last(shape.size());
  Node call = node;
  for (const std::string_view name : {"input", "weight"}) {
    call.set(name, ref(moved(rewriter.dense_operand(node.operand(name), layout), inverse(layout))));
  }
  const int bias = activation == nullptr ? node.operand("bias") : kNoValue;
  call.set("bias", ref(activation == nullptr ? kNoValue : rewriter.dense_operand(node.operand("bias"), {0})));
  if (activation != nullptr) {
    call.op = "trtcore.convolution_relu";
    for (const std::string_view name : {"stride", "padding", "dilation"})
      call.set(name, list(integers(node, name, shape.size() - 2)));
    std::erase_if(call.arguments,
                  [](const auto& each) { return each.first == "transposed" || each.first == "output_padding"; });
  }
  const int sums = bias == kNoValue ? result : rewriter.add(rewriter.value(result).dtype, shape);
  rewriter.give(moved(rewriter.call(call.op, call.arguments, result, shape), layout), sums, layout);
  if (bias == kNoValue) return;
  rewriter.end_task();
  Ints by_channel(shape.size() - 1, 1);
  by_channel.front() = shape[1];
  const Arguments terms{{"self", ref(sums)}, {"other", ref(rewriter.reshaped(bias, by_channel))}, {"alpha", {Size(1)}}};
  rewriter.keep({"aten.add.Tensor", terms, {result}, node.origin, {}});
}

bool is_depthwise(const Graph& graph, const Node& node) {
  if (!is_convolution(graph, node) || flag(node, "transposed")) return false;
  const Ints kernel = shape_of(graph, node, "weight");
  return kernel.size() == 4 && kernel[1] == 1 && kernel[0] == integer(node, "groups") &&
         integers(node, "dilation", 2) == Ints{1, 1} &&
         has_window_kernel(shape_of(graph, node, "input"), {kernel[2], kernel[3]}, integers(node, "stride", 2));
}

bool is_for_cudnn(const Graph& graph, const Node& node) {
  return is_convolution(graph, node) && !is_pointwise_convolution(graph, node) && !is_depthwise(graph, node);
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

}  // namespace

std::vector<Form> convolution_forms() {
  return {
      {"convolution", is_pointwise_convolution, is_epilogue, window_terms, as_image<write_pointwise_convolution>},
      {"convolution", is_for_cudnn, is_relu_of_cudnn, window_terms, as_image<write_convolution>, true},
      {"fused", is_fused_convolution, has_kernel_activation, window_terms, as_image<write_fused_convolution>, false,
       true},
      {"first", is_first_convolution, has_kernel_activation, window_terms, write_first_convolution},
      {"last", is_last_convolution, never, window_terms, write_last_convolution},
      {"depthwise", is_depthwise, has_kernel_activation, window_terms, write_depthwise},
  };
}

}  // namespace trtcore::placement
