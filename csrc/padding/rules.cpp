#include "padding/rules.h"

#include <algorithm>

namespace trtcore::padding {

Axes Step::axes(const std::string& name) const {
  const Ints& listed = attribute<Ints>(name);
  return {listed.begin(), listed.end()};
}

std::vector<Padded> Step::again(const Layout& layout) const {
  net::Builder& builder = padder.builder();
  const std::vector<Tensor> operands(inputs.begin(), inputs.end());
  const net::TensorType& type = network.tensors[layer.outputs.front()];
  if (layer.weights)
    return {{builder.add_holding(*layer.weights, layer.kind, operands, layer.attributes, type), layout}};
  return {{builder.add(layer.kind, operands, layer.attributes, type), layout}};
}

Factors Step::align(const std::vector<std::pair<int, int>>& places) {
  std::vector<std::pair<int, int>> full;
  std::ranges::copy_if(places, std::back_inserter(full), [&](const auto& place) {
    const Padded& x = inputs.at(place.first);
    return x.present() && !domain().is_one(x.size(place.second));
  });
  if (full.empty()) return {1};
  // The largest tensor stays as it is.
  const auto [chosen, chosen_axis] = std::ranges::max(
      full, {}, [&](const auto& place) { return padder.builder().bounds(volume(inputs[place.first].shape)).high; });
  const Factors factors = inputs[chosen].layout.at(chosen_axis);
  for (const auto& [input, axis] : full) {
    Padded& x = inputs[input];
    require(domain().are_one_together(x.size(axis), inputs[chosen].size(chosen_axis)),
            "it may broadcast an axis in some calls and not in others");
    if (x.layout[axis].size() > 1 || factors.size() > 1) x = padder.rearranged(x, axis, factors);
  }
  return factors;
}

Factors Step::align(int axis) {
  std::vector<std::pair<int, int>> places;
  for (const int input : net::axis_range(0, static_cast<int>(inputs.size()))) places.emplace_back(input, axis);
  return align(places);
}

}  // namespace trtcore::padding
