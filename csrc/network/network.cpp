#include "network/network.h"

#include <algorithm>
#include <ranges>

#include "network/rules.h"

namespace trtcore::net {

bool Tensor::empty() const { return std::ranges::find(shape, Size(0)) != shape.end(); }

Tensor Builder::new_tensor(const TensorType& type) {
  require(fits_engine(type.dtype), "TensorRT has no ", type.dtype);
  require(!limits_.missing_dtypes.contains(type.dtype), limits_.tensorrt, " has no ", type.dtype);
  require(type.shape.size() <= kMaxRank, "TensorRT takes at most ", kMaxRank, " axes, and this needs ",
          type.shape.size());
  network_.tensors.push_back(type);
  return {this, static_cast<int>(network_.tensors.size()) - 1, type.dtype, type.shape};
}

Tensor Builder::input(DType dtype, const Shape& shape) {
  Tensor tensor = new_tensor({dtype, shape});
  network_.inputs.push_back(tensor.id);
  inputs_.push_back(tensor);
  return tensor;
}

Tensor Builder::constant(const Weights& weights, const Ints& shape) {
  const DType dtype = weights.dtype();
  require(dtype != DType::UInt8 && dtype != DType::Int8, "TensorRT has no ", dtype, " constants");
  require(volume(to_shape(shape)) == weights.count(), weights.count(), " values cannot fill ", to_shape(shape));
  return add_holding(weights, "constant", {}, {{"shape", shape}}, {dtype, to_shape(shape)});
}

Tensor Builder::scalar(DType dtype, Scalar value) { return constant(Weights::of(dtype, std::vector{value}), {}); }

Tensor Builder::sizes(const Shape& sizes) {
  if (known(sizes)) {
    return constant(Weights::of(DType::Int64, values(sizes)), {static_cast<std::int64_t>(sizes.size())});
  }
  std::vector<Tensor> parts;
  for (const Size& size : sizes) parts.push_back(size_vector(size));
  return concat(parts, 0);
}

Tensor Builder::size(const Size& size) { return reshape(size_vector(size), {}); }

std::optional<Tensor> Builder::size_shown_by_input(const Size& size) {
  for (const Tensor& input : inputs_) {
    const auto axis = std::ranges::find(input.shape, size);
    if (axis == input.shape.end()) continue;
    const Tensor shape = add("shape", {input}, {}, {DType::Int64, {input.rank()}});
    return narrow(shape, 0, axis - input.shape.begin(), 1);
  }
  return std::nullopt;
}

Tensor Builder::size_vector(const Size& size) {
  if (size.known()) return sizes({size});
  const std::string key = size.str();
  if (const auto found = size_vectors_.find(key); found != size_vectors_.end()) return found->second;
  Tensor sum = size_shown_by_input(size).value_or(Tensor{});
  if (!sum.present()) {
    sum = sizes({size.offset()});
    for (const Size::Term& term : size.terms()) {
      Tensor product = sizes({term.coefficient});
      for (const auto& factor : term.factors) product = product * atom_vector(*factor);
      sum = sum + product;
    }
  }
  return size_vectors_[key] = sum;
}

Tensor Builder::atom_vector(const Size::Atom& atom) {
  if (atom.kind != Size::Kind::Symbol) {
    const Tensor a = size_vector(atom.operands[0]);
    const Tensor b = size_vector(atom.operands[1]);
    if (atom.kind == Size::Kind::FloorDiv) return elementwise("FLOOR_DIV", a, b);
    return elementwise(atom.kind == Size::Kind::Min ? "MIN" : "MAX", a, b);
  }
  const Size symbol = Size::symbol(atom.text);
  if (const auto shown = size_shown_by_input(symbol)) return *shown;
  network_.size_inputs.push_back(atom.text);
  return add("shape", {input(DType::Int32, {symbol})}, {}, {DType::Int64, {1}});
}

Tensor Builder::add(std::string kind, const std::vector<Tensor>& inputs, Attributes attributes, TensorType output) {
  return add_many(std::move(kind), inputs, std::move(attributes), {std::move(output)}).front();
}

Tensor Builder::add_holding(const Weights& weights, std::string kind, const std::vector<Tensor>& inputs,
                            Attributes attributes, TensorType output) {
  Tensor tensor = add(std::move(kind), inputs, std::move(attributes), std::move(output));
  network_.layers.back().weights = weights;
  return tensor;
}

std::vector<Tensor> Builder::add_many(std::string kind, const std::vector<Tensor>& inputs, Attributes attributes,
                                      const std::vector<TensorType>& outputs) {
  require(has_layer(kind), limits_.tensorrt, " has no ", kind, " layer");
  Layer layer{std::move(kind), {}, std::move(attributes), {}, origin_, std::nullopt, node_};
  for (const Tensor& input : inputs) layer.inputs.push_back(input.id);
  std::vector<Tensor> results;
  for (const TensorType& type : outputs) {
    results.push_back(new_tensor(type));
    layer.outputs.push_back(results.back().id);
    producers_[results.back().id] = network_.layers.size();
  }
  network_.layers.push_back(std::move(layer));
  return results;
}

const Layer* Builder::producer(const Tensor& tensor) const {
  const auto found = producers_.find(tensor.id);
  return found == producers_.end() ? nullptr : &network_.layers[found->second];
}

std::optional<Weights> Builder::weights(const Tensor& tensor) const {
  const Layer* layer = producer(tensor);
  return layer != nullptr && layer->kind == "constant" ? layer->weights : std::nullopt;
}

std::set<int> Builder::sources_of(const std::vector<Tensor>& results, bool through_shapes) const {
  std::set<int> sources;
  for (const Tensor& result : results) sources.insert(result.id);
  for (const Layer& layer : std::views::reverse(network_.layers)) {
    if (layer.kind == "shape" && !through_shapes) continue;
    if (std::ranges::none_of(layer.outputs, [&](int id) { return sources.contains(id); })) continue;
    sources.insert(layer.inputs.begin(), layer.inputs.end());
  }
  return sources;
}

std::vector<Tensor> Builder::inputs_used_for_shape_only(const std::vector<Tensor>& results) const {
  const std::set<int> used = sources_of(results, true);
  const std::set<int> read = sources_of(results, false);
  std::vector<Tensor> found;
  std::ranges::copy_if(inputs_, std::back_inserter(found),
                       [&](const Tensor& input) { return used.contains(input.id) && !read.contains(input.id); });
  return found;
}

// TensorRT refuses an input as an output, and one tensor as two outputs. A copy is always safe, but often a kernel.
Tensor Builder::claim_as_output(const Tensor& x) {
  const Layer* source = producer(x);
  // A norm's kernel writes any shape. After a product, a reshape that is an output keeps the bias out of its kernel.
  const Layer* before = source != nullptr && source->kind == "reshape" ? producer(tensor(source->inputs[0])) : nullptr;
  const Layer* kernel = before != nullptr && before->kind == "normalization" ? before : source;
  const bool is_computed = kernel != nullptr && is_float(x.dtype) &&
                           one_of(kernel->kind, {"elementwise", "activation", "cast", "matmul", "convolution",
                                                 "normalization", "group_normalization", "to_channels_last"});
  if (is_computed && claimed_.insert(x.id).second) return x;
  // A uint8 tensor may not lie inside the network, so its cast is repeated as the last layer.
  const bool bytes = x.dtype == DType::UInt8 && source != nullptr && source->kind == "cast";
  Tensor read = x;
  if (bytes) read.id = source->inputs.front();
  return add(bytes ? "cast" : "identity", {read}, {}, {x.dtype, x.shape});
}

Network Builder::finish(const std::vector<Tensor>& outputs) {
  std::vector<Tensor> results;
  for (const Tensor& output : outputs) {
    results.push_back(claim_as_output(output));
    network_.outputs.push_back(results.back().id);
  }
  const std::set<int> needed = sources_of(results, true);
  std::erase_if(network_.layers, [&](const Layer& layer) {
    return std::ranges::none_of(layer.outputs, [&](int id) { return needed.contains(id); });
  });
  return std::move(network_);
}

}  // namespace trtcore::net
