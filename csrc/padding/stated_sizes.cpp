#include "padding/stated_sizes.h"

namespace trtcore::padding {
namespace {

Size combined(const std::string& operation, const Size& a, const Size& b) {
  if (operation == "SUM") return a + b;
  if (operation == "PROD") return a * b;
  if (operation == "FLOOR_DIV") return floor_div(a, b);
  require(operation == "MIN" || operation == "MAX", "it computes a position with ", operation);
  return operation == "MIN" ? min(a, b) : max(a, b);
}

}  // namespace

StatedSizes::StatedSizes(const net::Network& network) : network_(network) {
  for (const net::Layer& layer : network.layers) producers_[layer.outputs.front()] = &layer;
}

Shape StatedSizes::of(const net::Layer& layer, const std::string& attribute, std::size_t input) const {
  const int tensor = layer.inputs.at(input);
  return tensor == net::kAbsent ? to_shape(std::get<Ints>(layer.attributes.at(attribute))) : held_by(tensor);
}

Shape StatedSizes::held_by(int tensor) const {
  require(producers_.contains(tensor), "it takes a position from data");
  const net::Layer& layer = *producers_.at(tensor);
  if (layer.kind == "shape") return network_.tensors[layer.inputs.front()].shape;
  if (layer.kind == "slice") return {held_by(layer.inputs.front()).at(of(layer, "start", 1).front().value())};
  Shape sizes;
  if (layer.weights) {
    for (std::int64_t at = 0; at < layer.weights->count(); ++at) sizes.emplace_back(layer.weights->at(at).integer());
    return sizes;
  }
  for (const int input : layer.inputs) {
    const Shape part = held_by(input);
    sizes.insert(sizes.end(), part.begin(), part.end());
  }
  if (layer.kind == "concat") return sizes;
  require(layer.kind == "elementwise" && sizes.size() == 2, "it computes a position with a ", layer.kind, " layer");
  return {combined(std::get<std::string>(layer.attributes.at("operation")), sizes[0], sizes[1])};
}

}  // namespace trtcore::padding
