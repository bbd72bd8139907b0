// The forms of the norms, pooling and resizing between convolutions.
#include <ranges>
#include <set>

#include "common/kernel_limits.h"
#include "common/layout.h"
#include "placement/forms.h"

namespace trtcore::placement {
namespace {

using graph::Graph;
using graph::Node;

constexpr std::int64_t kTermsOfNorm = 8;
constexpr std::int64_t kTermsOfResize = 4;

// Group norms and global pooling do not mind how many axes the pixels have.
Ints with_two_sides(const Ints& shape) { return {shape[0], shape[1], shape[2], product_of(shape, 3)}; }

bool is_group_norm(const Graph& graph, const Node& node) {
  return node.op == "aten.native_group_norm" && shape_of(graph, node, "input").size() > 2 &&
         is_constant(graph, node.operand("weight")) && is_constant(graph, node.operand("bias")) &&
         has_group_norm_kernel(with_two_sides(shape_of(graph, node, "input")));
}

void write_group_norm(Rewriter& rewriter, const Node& node, const Node* activation) {
  const Ints image = with_two_sides(rewriter.shape(node.outputs.front()));
  const int input = rewriter.reshaped(node.operand("input"), image);
  const int result = rewriter.add(rewriter.value(input).dtype, image);
  const Arguments arguments{{"input", ref(rewriter.dense_operand(input, channels_last()))},
                            {"weight", ref(as_floats(rewriter, node.operand("weight"), {0}))},
                            {"bias", ref(as_floats(rewriter, node.operand("bias"), {0}))},
                            {"groups", *node.argument("group")},
                            {"eps", *node.argument("eps")},
                            {"activation", {activation_name(activation)}}};
  const Ints shape = permuted(rewriter.shape(result), channels_last());
  rewriter.give(rewriter.call("trtcore.group_norm", arguments, result, shape), result, channels_last());
  rewriter.define(node.outputs.front(), result);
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

// Whether only operators that keep the shape lie between a convolution and this value.
bool comes_from_convolution(const Graph& graph, int id) {
  for (const Node& node : graph.nodes | std::views::reverse) {
    if (node.outputs.empty() || node.outputs.front() != id) continue;
    if (node.op == "aten.convolution") return true;
    if (node.inputs().empty() || graph.values[node.inputs().front()].shape != graph.values[id].shape) break;
    id = node.inputs().front();
  }
  return false;
}

bool reduces_all_pixels(const Graph& graph, const Node& node) {
  const auto rank = std::ssize(shape_of(graph, node, "self"));
  if (node.argument("dim") == nullptr) {
    return product_of(values(graph.values[node.outputs.front()].shape), 2) == 1 &&
           std::ssize(integers(node, "output_size")) == rank - 2;
  }
  if (std::holds_alternative<std::monostate>(node.argument("dim")->value)) return false;
  std::set<std::int64_t> axes;
  for (const std::int64_t axis : integers(node, "dim")) axes.insert((axis + rank) % rank);
  return std::ssize(axes) == rank - 2 && *axes.begin() == 2;
}

bool is_mean(const Node& node) {
  return node.op == "aten.mean.dim" || node.op.find("adaptive_avg_pool") != std::string::npos;
}

// With three axes or five, a tensor may as well hold tokens, whose last axis is no row of pixels.
bool is_global_pooling(const Graph& graph, const Node& node) {
  const bool is_maximum =
      node.op == "aten.amax" || node.op == "aten.max.dim" || node.op.starts_with("aten.adaptive_max_pool");
  if (!is_mean(node) && !is_maximum) return false;
  const Ints shape = shape_of(graph, node, "self");
  return shape.size() > 2 && reduces_all_pixels(graph, node) &&
         has_global_pooling_kernel(graph.values[node.outputs.front()].dtype, with_two_sides(shape)) &&
         (shape.size() == 4 || comes_from_convolution(graph, node.operand("self")));
}

void write_global_pooling(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  const int input = rewriter.reshaped(node.operand("self"), with_two_sides(rewriter.shape(node.operand("self"))));
  const Ints shape{rewriter.shape(input)[0], rewriter.shape(input)[1]};
  const int pooled = rewriter.add(rewriter.value(input).dtype, shape);
  const Arguments arguments{{"input", ref(rewriter.dense_operand(input, channels_last()))}};
  const std::string op = is_mean(node) ? "trtcore.pixel_mean" : "trtcore.pixel_max";
  rewriter.give(rewriter.call(op, arguments, pooled, shape), pooled, row_major(2));
  rewriter.define(node.outputs.front(), pooled);
}

// A scale factor whose result was rounded samples other places than the sizes say, and the kernel knows only those.
bool is_resize(const Graph& graph, const Node& node) {
  if (node.op != "aten.upsample_bilinear2d" && node.op != "aten.upsample_bilinear2d.vec") return false;
  const Ints from = values(graph.values[node.inputs().front()].shape);
  const Ints to = values(graph.values[node.outputs.front()].shape);
  const auto follows_sizes = [&](int axis) {
    const graph::Argument* given = node.argument("scale_factors");
    if (given == nullptr) given = node.argument(axis == 2 ? "scales_h" : "scales_w");
    if (const auto* both = std::get_if<graph::Argument::List>(&given->value)) given = &both->at(axis - 2);
    const auto* factor = std::get_if<double>(&given->value);
    return factor == nullptr || *factor * static_cast<double>(from[axis]) == static_cast<double>(to[axis]);
  };
  return from != to && has_resize_kernel(from, {to[2], to[3]}) && follows_sizes(2) && follows_sizes(3);
}

// An image that cannot cross with its channels last goes as one image for each channel.
void write_resize(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  const int input = node.inputs().front();
  const DType dtype = rewriter.value(input).dtype;
  const bool keeps_channels = fits_channels_last(dtype, rewriter.value(input).shape);
  const auto arranged = [&](const Ints& shape) {
    return keeps_channels ? shape : Ints{shape[0] * shape[1], 1, shape[2], shape[3]};
  };
  const Ints shape = arranged(rewriter.shape(node.outputs.front()));
  const int pixels = rewriter.dense_operand(rewriter.reshaped(input, arranged(rewriter.shape(input))), channels_last());
  const Arguments arguments{{"input", ref(pixels)},
                            {"output_size", list({shape[2], shape[3]})},
                            {"align_corners", *node.argument("align_corners")}};
  const int result = rewriter.add(dtype, shape);
  rewriter.give(rewriter.call("trtcore.bilinear_resize", arguments, result, permuted(shape, channels_last())), result,
                channels_last());
  rewriter.define(node.outputs.front(), result);
}

}  // namespace

std::vector<Form> image_forms() {
  return {
      {"norm", is_group_norm, has_kernel_activation, [](const Graph&, const Node&) { return kTermsOfNorm; },
       write_group_norm},
      {"pooling", is_max_pooling, never,
       [](const Graph&, const Node& node) { return product_of(integers(node, "kernel_size", 2)); }, write_max_pooling},
      {"pooling", is_global_pooling, never,
       [](const Graph& graph, const Node& node) { return product_of(shape_of(graph, node, "self"), 2); },
       write_global_pooling},
      {"resize", is_resize, never, [](const Graph&, const Node&) { return kTermsOfResize; }, write_resize},
  };
}

}  // namespace trtcore::placement
