// Quantised layers: which can be quantised, and the nodes that they become.
#pragma once

#include <map>
#include <string>
#include <tuple>
#include <vector>

#include "graph/graph.h"

namespace trtcore::graph {

// A value of the option `quantize`.
enum class Format : std::uint8_t { None, Int8Weights, Int4Weights, Int8, Float8 };

// The names of a layer's arguments, and the axis of its weight that has the output channels. An embedding has no input.
struct LayerArguments {
  std::string input;
  std::string weight;
  std::string bias;
  int axis = 0;
};

// Null unless the node is a product, convolution or embedding with constant float weights.
const LayerArguments* layer_arguments(const Graph& graph, const Node& node);

// Sets the node's quantisation. Gives the reason if it is a layer worth quantising, but has no such form.
std::string choose_quantization(const Graph& graph, Node& node, Format format);

// Sets a layer's quantisation to what the model's own quantisers have done, as far as TensorRT has a form for that.
// `own` has the weights' type and scales, and if its input is rounded to that type too, the step.
void keep_quantization(const Graph& graph, Node& node, Quantization own);

// Rewrites the layers that have a quantisation. A weight that several of them share is rounded once.
class Quantizer {
 public:
  explicit Quantizer(Graph& graph) : graph_(graph) {}

  // The nodes in place of a layer whose weight is still the model's, and whose other values have their final types.
  std::vector<Node> rewritten(Node layer, const LayerArguments& names);

 private:
  // The values of the elements and of their scales.
  std::pair<int, int> rounded(int weight, int axis, const Quantization& how, DType scale_type);
  int bias_beside_zero(const Node& layer, const LayerArguments& names);
  // The value of a layer's input times these factors. The node that computes it is added, unless one already does.
  int smoothed(const Node& layer, const Argument& factors, std::vector<Node>& nodes);
  Argument constant(std::vector<float> values, const Shape& shape);

  Graph& graph_;
  std::map<std::tuple<int, int, Stored, DType, std::vector<float>>, std::pair<int, int>> rounded_;
  std::map<std::pair<std::vector<float>, std::size_t>, int> constants_;
  std::map<std::pair<int, int>, int> smoothed_;
};

// Gives the products of one input with quantised weights one matrix. TensorRT does that itself only for other products,
// and for one row a small matrix takes as long to start as to read.
void merge_quantized_weights(Graph& graph);

// Has the arguments self, a constant of 8 bits, and scale, with an element for each index of its first axis.
inline constexpr std::string_view kDequantize = "trtcore.dequantize";
// Has the arguments self and smoothing, by which it multiplies in float32.
inline constexpr std::string_view kSmooth = "trtcore.smooth";
// As aten.linear. The weight is as `quantize` gives it, and the argument scale is float32, with a row for each channel
// and a column for each block.
inline constexpr std::string_view kLinearOfQuantizedWeights = "trtcore.linear_of_quantized_weights";
// The same with one block, and with the input rounded to the weight's type. The input is step * (element + zero) if
// there are those arguments. Otherwise each row's step is found in each call. Before that, the input is
// multiplied by the argument smoothing, if there is one.
inline constexpr std::string_view kQuantizedLinear = "trtcore.quantized_linear";
// The like for aten.convolution of images, each of which has its own step. The argument kernel is the weight's shape.
inline constexpr std::string_view kQuantizedConvolution = "trtcore.quantized_convolution";

}  // namespace trtcore::graph
