#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <variant>
#include <vector>

#include "common/errors.h"
#include "common/size.h"
#include "common/weights.h"

namespace trtcore::net {

// Stands for an optional input of a layer that is not given.
inline constexpr int kAbsent = -1;
inline constexpr int kMaxRank = 8;

using Attribute = std::variant<bool, std::int64_t, double, std::string, Ints>;
using Attributes = std::map<std::string, Attribute>;

// One TensorRT layer. Attribute values that name an enumerator use TensorRT's spelling.
struct Layer {
  std::string kind;
  std::vector<int> inputs;
  Attributes attributes;
  std::vector<int> outputs;
  // The operator and source line that the layer came from.
  std::string origin;
  std::optional<Weights> weights;
  // The index of the graph's node that the layer came from.
  int node = kAbsent;
};

struct TensorType {
  DType dtype;
  Shape shape;
};

// Layers in running order. Tensors are indices into `tensors`.
struct Network {
  std::vector<TensorType> tensors;
  std::vector<Layer> layers;
  std::vector<int> inputs;
  std::vector<int> outputs;
  // Symbols that no input shows. Each is the length of one more input, after the others.
  std::vector<std::string> size_inputs;
};

// What the TensorRT in use lacks.
struct Limits {
  std::string tensorrt = "TensorRT";
  std::set<std::string> missing_layers;
  std::set<DType> missing_dtypes;
};

class Builder;

// A tensor of a network under construction, constant or computed alike.
struct Tensor {
  Builder* builder = nullptr;
  int id = kAbsent;
  DType dtype = DType::Other;
  Shape shape;

  int rank() const { return static_cast<int>(shape.size()); }
  // The size of an axis; a negative axis counts from the end.
  const Size& size(int axis) const { return shape.at(axis < 0 ? axis + rank() : axis); }
  // Whether it has no elements in any call.
  bool empty() const;
  bool present() const { return id != kAbsent; }
};

// Collects layers. The functions of layers.h check each layer's rule and then call `add`.
class Builder {
 public:
  // `exact_shapes` are the symbols' values in the profiles that take a single shape.
  Builder(SymbolRanges ranges, Limits limits, std::vector<SymbolValues> exact_shapes = {})
      : ranges_(std::move(ranges)), limits_(std::move(limits)), exact_shapes_(std::move(exact_shapes)) {}
  Builder(const Builder&) = delete;
  Builder& operator=(const Builder&) = delete;

  Tensor input(DType dtype, const Shape& shape);
  Tensor constant(const Weights& weights, const Ints& shape);
  // A constant of rank 0.
  Tensor scalar(DType dtype, Scalar value);
  // The sizes as an int64 vector, computed from the inputs' shapes where they are not known.
  Tensor sizes(const Shape& sizes);
  // One size as an int64 tensor of rank 0.
  Tensor size(const Size& size);

  // Appends a layer with one output.
  Tensor add(std::string kind, const std::vector<Tensor>& inputs, Attributes attributes, TensorType output);
  // Appends a layer with one output and weights of its own.
  Tensor add_holding(const Weights& weights, std::string kind, const std::vector<Tensor>& inputs, Attributes attributes,
                     TensorType output);
  // Appends a layer with any number of outputs.
  std::vector<Tensor> add_many(std::string kind, const std::vector<Tensor>& inputs, Attributes attributes,
                               const std::vector<TensorType>& outputs);

  // Labels the layers added from now on.
  void set_origin(std::string origin, int node = kAbsent) {
    origin_ = std::move(origin);
    node_ = node;
  }
  // The layer that computes the tensor, or null for an input. Valid until the next layer is added.
  const Layer* producer(const Tensor& tensor) const;
  // The tensor that a layer refers to.
  Tensor tensor(int id) { return {this, id, network_.tensors.at(id).dtype, network_.tensors.at(id).shape}; }
  const std::vector<Layer>& layers() const { return network_.layers; }
  // The elements of a constant. Only for shortcuts: a converter must work without them.
  std::optional<Weights> weights(const Tensor& tensor) const;
  // A range that holds the size in every call.
  Interval bounds(const Size& size) const { return size.bounds(ranges_); }
  const std::vector<SymbolValues>& exact_shapes() const { return exact_shapes_; }
  // Whether the TensorRT in use has this kind of layer.
  bool has_layer(const std::string& kind) const { return !limits_.missing_layers.contains(kind); }
  bool has_dtype(DType dtype) const { return !limits_.missing_dtypes.contains(dtype); }

  // The inputs whose shapes the results depend on, but not their elements.
  std::vector<Tensor> inputs_used_for_shape_only(const std::vector<Tensor>& results) const;
  // The tensor to make an output of: this one if TensorRT allows that, else a copy.
  Tensor claim_as_output(const Tensor& x);
  // The network that computes the outputs, without the layers that they do not need.
  Network finish(const std::vector<Tensor>& outputs);

 private:
  std::set<int> sources_of(const std::vector<Tensor>& results, bool through_shapes) const;
  Tensor new_tensor(const TensorType& type);
  Tensor size_vector(const Size& size);
  Tensor atom_vector(const Size::Atom& atom);
  std::optional<Tensor> size_shown_by_input(const Size& size);

  SymbolRanges ranges_;
  Limits limits_;
  std::vector<SymbolValues> exact_shapes_;
  Network network_;
  std::string origin_;
  int node_ = kAbsent;
  std::vector<Tensor> inputs_;
  std::set<int> claimed_;
  std::map<int, std::size_t> producers_;
  std::map<std::string, Tensor> size_vectors_;
};

}  // namespace trtcore::net
