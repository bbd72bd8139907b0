#include "graph/quantization.h"

#include <algorithm>
#include <numeric>
#include <span>

#include "common/errors.h"
#include "graph/patterns.h"

namespace trtcore::graph {
namespace {

// Below these a layer saves next to nothing, and few terms average out its rounding errors.
constexpr std::int64_t kFewestWeights = 4096;
constexpr std::int64_t kFewestTerms = 32;
// TensorRT's kernels for int4 take blocks of 64 or 128, and the smaller ones are more exact.
constexpr std::int64_t kInt4Block = 64;
// A layer with this many outputs scores a vocabulary. In int4 it would cost more perplexity than all the others.
constexpr std::int64_t kFewestWords = 30000;
// The kernels that multiply 8 bits read and write 16 bytes at a time.
constexpr std::int64_t kTermsAtOnce = 16;
constexpr std::int64_t kChannelsAtOnce = 8;

Argument ref(int id) { return id == kNoValue ? Argument{} : Argument{ValueRef{id}}; }

bool is_convolution(const Node& node) { return node.op == "aten.convolution"; }
bool is_product(const Node& node) { return !is_convolution(node) && node.op != "aten.embedding"; }

bool is_one(const Argument& argument) {
  const auto* real = std::get_if<double>(&argument.value);
  return real != nullptr ? *real == 1 : is_integer(argument, 1);
}

// The output channels of a layer, and the weights of each.
std::pair<std::int64_t, std::int64_t> sides_of(const Value& weight, int axis) {
  const std::int64_t channels = weight.shape[axis].value();
  return {channels, volume(weight.shape).value() / channels};
}

// Why TensorRT cannot multiply the layer's input and weights in this type, or nothing.
std::string obstacle(const Graph& graph, const Node& node, const LayerArguments& names, Stored stored) {
  const Value& weight = graph.values[node.operand(names.weight)];
  if (is_convolution(node) && stored != Stored::Float8) return "TensorRT-RTX has no int8 convolution";
  if (is_convolution(node) && (weight.shape.size() != 4 || !is_integer(node, "groups", 1))) {
    return "only convolutions of two axes and one group gain from float8";
  }
  const std::int64_t terms = weight.shape[1 - names.axis].value();
  const std::int64_t channels = weight.shape[names.axis].value();
  if (terms % kTermsAtOnce == 0 && channels % kChannelsAtOnce == 0) return {};
  return text("8-bit kernels need multiples of ", kTermsAtOnce, " inputs and ", kChannelsAtOnce,
              " outputs, and it has ", terms, " and ", channels);
}

// The same scales for shorter blocks, if these are longer than TensorRT's kernels for int4 take.
std::vector<float> in_short_blocks(const std::vector<float>& scales, std::int64_t block) {
  const std::int64_t shorter = block > 2 * kInt4Block && block % kInt4Block == 0 ? kInt4Block : block;
  std::vector<float> repeated;
  for (const float scale : scales) repeated.insert(repeated.end(), block / shorter, scale);
  return repeated;
}

}  // namespace

const LayerArguments* layer_arguments(const Graph& graph, const Node& node) {
  static const std::map<std::string, LayerArguments> layers{
      {"aten.addmm", {"mat1", "mat2", "self", 1}}, {"aten.convolution", {"input", "weight", "bias", 0}},
      {"aten.embedding", {"", "weight", "", 0}},   {"aten.linear", {"input", "weight", "bias", 0}},
      {"aten.matmul", {"self", "other", "", 1}},   {"aten.mm", {"self", "mat2", "", 1}}};
  const auto found = layers.find(node.op);
  if (found == layers.end()) return nullptr;
  const Value& weight = graph.values[node.operand(found->second.weight)];
  if (!weight.constant || !is_float(weight.dtype) || weight.constant->count() == 0) return nullptr;
  const Argument* transposed = node.argument("transposed");
  if (transposed != nullptr && std::get<bool>(transposed->value)) return nullptr;
  if (!is_convolution(node) && weight.shape.size() != 2) return nullptr;
  const int bias = node.operand(found->second.bias);
  const bool is_plain = std::ranges::all_of(node.arguments, [](const auto& each) {
    return (each.first != "alpha" && each.first != "beta") || is_one(each.second);
  });
  const bool has_vector = bias == kNoValue || graph.values[bias].shape.size() <= 1;
  return is_plain && has_vector && volume(graph.values[node.outputs.front()].shape) != 0 ? &found->second : nullptr;
}

std::string choose_quantization(const Graph& graph, Node& node, Format format) {
  const LayerArguments* names = format != Format::None ? layer_arguments(graph, node) : nullptr;
  if (names == nullptr) return {};
  const Value& weight = graph.values[node.operand(names->weight)];
  const auto [channels, terms] = sides_of(weight, names->axis);
  if (channels * terms < kFewestWeights || terms < kFewestTerms || !weight.constant->is_finite()) return {};
  Quantization& chosen = node.treatment.quantization;
  if (format == Format::Int8Weights || format == Format::Int4Weights) {
    const bool takes_int4 =
        format == Format::Int4Weights && is_product(node) && terms % kInt4Block == 0 && channels < kFewestWords;
    chosen.stored = takes_int4 ? Stored::Int4 : Stored::Int8;
    return {};
  }
  if (names->input.empty()) return {};
  const Stored stored = format == Format::Int8 ? Stored::Int8 : Stored::Float8;
  if (const std::string why = obstacle(graph, node, *names, stored); !why.empty()) return "it is not quantised: " + why;
  chosen.stored = stored;
  chosen.rounds_input = true;
  return {};
}

void keep_quantization(const Graph& graph, Node& node, Quantization own) {
  const LayerArguments* names = layer_arguments(graph, node);
  if (names == nullptr) return;
  const auto [channels, terms] = sides_of(graph.values[node.operand(names->weight)], names->axis);
  const std::int64_t block = channels * terms / std::ssize(own.scales);
  if (!is_product(node) && block != terms) return;
  const int bias = node.operand(names->bias);
  const Stored wider = own.stored == Stored::Int4 ? Stored::Int8 : own.stored;
  // The zero point goes into the bias, which cannot tell a convolution's padding from its image.
  const bool takes_zero = own.zero == 0 || (is_product(node) && (bias == kNoValue || graph.values[bias].constant));
  own.rounds_input = own.rounds_input && !names->input.empty() && block == terms && takes_zero &&
                     obstacle(graph, node, *names, wider).empty();
  if (own.rounds_input || !is_product(node) || block % kTermsAtOnce != 0) own.stored = wider;
  if (own.stored == Stored::Int4) own.scales = in_short_blocks(own.scales, block);
  node.treatment.quantization = std::move(own);
}

Argument Quantizer::constant(std::vector<float> values, const Shape& shape) {
  // Layers that read the same input with the same constants share the kernel that rounds it.
  const auto [found, is_new] = constants_.try_emplace({values, shape.size()});
  if (is_new) found->second = graph_.add({DType::Float32, shape, Weights::owning(std::move(values)), {}});
  return ref(found->second);
}

std::pair<int, int> Quantizer::rounded(int weight, int axis, const Quantization& how, DType scale_type) {
  const auto key = std::tuple{weight, axis, how.stored, scale_type, how.smoothing};
  if (const auto found = rounded_.find(key); found != rounded_.end()) return found->second;
  const Value original = graph_.values[weight];
  if (!original.constant) throw std::logic_error("only a constant can be quantized");
  const auto [channels, terms] = sides_of(original, axis);
  std::vector<float> rows = rows_of(*original.constant, values(original.shape), axis);
  for (std::int64_t channel = 0; channel < channels && !how.smoothing.empty(); ++channel) {
    const auto row = std::span(rows).subspan(channel * terms, terms);
    std::ranges::transform(row, how.smoothing, row.begin(), std::multiplies());
  }
  const std::int64_t block = how.stored == Stored::Int4 ? kInt4Block : terms;
  std::vector<float> scales = how.scales.empty() ? choose_scales(rows, block, how.stored, scale_type) : how.scales;
  const Weights elements = quantize(std::move(rows), scales, how.stored);
  const int stored = graph_.add({elements.dtype(), {channels, elements.count() / channels}, elements, {}});
  const Shape blocks{channels, std::ssize(scales) / channels};
  return rounded_[key] = {stored, graph_.add({DType::Float32, blocks, Weights::owning(std::move(scales)), {}})};
}

int Quantizer::bias_beside_zero(const Node& layer, const LayerArguments& names) {
  const Quantization& how = layer.treatment.quantization;
  const int bias = layer.operand(names.bias);
  const Value weight = graph_.values[layer.operand(names.weight)];
  if (how.zero == 0 || !weight.constant) return bias;
  const auto [channels, terms] = sides_of(weight, names.axis);
  const std::vector<float> rows = rows_of(*weight.constant, values(weight.shape), names.axis);
  const std::optional<Weights> own = bias != kNoValue ? graph_.values[bias].constant : std::nullopt;
  std::vector<float> sums;
  for (std::int64_t channel = 0; channel < channels; ++channel) {
    const auto row = std::span(rows).subspan(channel * terms, terms);
    const double shift = how.step * how.zero * std::reduce(row.begin(), row.end(), 0.0);
    sums.push_back(static_cast<float>(shift + (own ? own->at(channel % own->count()).real() : 0)));
  }
  return graph_.add({DType::Float32, {channels}, Weights::owning(std::move(sums)), {}});
}

int Quantizer::smoothed(const Node& layer, const Argument& factors, std::vector<Node>& nodes) {
  const int input = layer.operand("input");
  const auto [found, is_new] = smoothed_.try_emplace({input, std::get<ValueRef>(factors.value).id});
  if (!is_new) return found->second;
  const Value given = graph_.values[input];
  found->second = graph_.add({given.dtype, given.shape, {}, {}});
  nodes.push_back(
      {std::string(kSmooth), {{"self", ref(input)}, {"smoothing", factors}}, {found->second}, layer.origin, {}});
  return found->second;
}

std::vector<Node> Quantizer::rewritten(Node layer, const LayerArguments& names) {
  const Quantization how = layer.treatment.quantization;
  const int weight = layer.operand(names.weight);
  const Shape shape = graph_.values[weight].shape;
  const DType dtype = graph_.values[layer.outputs.front()].dtype;
  // Other scales are applied in float32.
  const bool has_narrow_scales = how.stored == Stored::Int4 || (!how.rounds_input && !is_product(layer));
  const auto [elements, scales] = rounded(weight, names.axis, how, has_narrow_scales ? dtype : DType::Float32);
  if (!how.rounds_input && !is_product(layer)) {
    const Weights narrow = graph_.values[scales].constant.value_or(Weights::owning({})).to(dtype);
    const int scale = graph_.add({dtype, {shape[0]}, narrow, {}});
    const int wide = graph_.add({dtype, shape, {}, {}});
    layer.set(names.weight, ref(wide));
    return {{std::string(kDequantize), {{"self", ref(elements)}, {"scale", ref(scale)}}, {wide}, layer.origin, {}},
            layer};
  }
  auto& arguments = layer.arguments;
  if (is_convolution(layer)) {
    layer.op = kQuantizedConvolution;
    layer.set("weight", ref(elements));
    arguments.emplace_back("kernel", Argument{Argument::List{{shape[0]}, {shape[1]}, {shape[2]}, {shape[3]}}});
  } else {
    layer.op = how.rounds_input ? kQuantizedLinear : kLinearOfQuantizedWeights;
    const int bias = how.rounds_input ? bias_beside_zero(layer, names) : layer.operand(names.bias);
    arguments = {{"input", ref(layer.operand(names.input))}, {"weight", ref(elements)}, {"bias", ref(bias)}};
  }
  arguments.emplace_back("scale", ref(scales));
  if (how.rounds_input && how.step != 0) arguments.emplace_back("step", constant({static_cast<float>(how.step)}, {}));
  if (how.rounds_input && how.zero != 0) arguments.emplace_back("zero", constant({static_cast<float>(how.zero)}, {}));
  std::vector<Node> nodes;
  if (!how.smoothing.empty()) {
    std::vector<float> inverse = how.smoothing;
    for (float& each : inverse) each = 1 / each;
    const Argument factors = constant(std::move(inverse), {std::ssize(how.smoothing)});
    if (how.rounds_input) {
      arguments.emplace_back("smoothing", factors);
    } else {
      layer.set("input", ref(smoothed(layer, factors, nodes)));
    }
  }
  layer.treatment = {};
  nodes.push_back(std::move(layer));
  return nodes;
}

}  // namespace trtcore::graph
