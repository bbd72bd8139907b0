// For each kind of layer, how it computes the true elements of its results from tensors that are padded.
#pragma once

#include "padding/stated_sizes.h"
#include "padding/tensors.h"

namespace trtcore::padding {

// One layer of the original network, as its rule sees it.
struct Step {
  const net::Network& network;
  const net::Layer& layer;
  const StatedSizes& stated;
  Padder& padder;
  // The layer's inputs in the padded network. A rule replaces those that it masks or moves.
  std::vector<Padded> inputs;

  template <class T>
  const T& attribute(const std::string& name) const {
    return std::get<T>(layer.attributes.at(name));
  }
  int axis() const { return static_cast<int>(attribute<std::int64_t>("axis")); }
  Axes axes(const std::string& name) const;
  const Shape& shape() const { return network.tensors[layer.outputs.front()].shape; }
  const Domain& domain() const { return padder.domain(); }

  // Adds the same layer on `inputs`, and gives its results this layout.
  std::vector<Padded> again(const Layout& layout) const;
  // Lays out alike the axes that meet, each given as an input and its axis, and returns their factors. An axis of
  // size 1 broadcasts.
  Factors align(const std::vector<std::pair<int, int>>& places);
  // Aligns one axis of all the inputs.
  Factors align(int axis);
};

// Gives the layer's results. Unsupported if it cannot keep the padding out of them.
using Rule = std::vector<Padded> (*)(Step& step);
using Rules = std::map<std::string, Rule>;

void add_arithmetic_rules(Rules& rules);
void add_movement_rules(Rules& rules);
void add_neural_rules(Rules& rules);

// The value that changes no result of a reduction, with the type of x.
Tensor neutral(const std::string& operation, const Tensor& x);
// 0 for a true element, and minus infinity for padding.
Tensor hiding_bias(const Tensor& is_true, DType dtype);
// The scores of a softmax, with minus infinity in the padding.
Tensor hidden(const Tensor& scores, const Tensor& is_true);
// The mean of the true elements along these axes, in float32.
Tensor true_mean(Padder& padder, const Padded& x, const Axes& axes, bool keep_axes);

}  // namespace trtcore::padding
