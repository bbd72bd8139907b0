#include "padding/cost.h"

#include "network/rules.h"

namespace trtcore::padding {
namespace {

// A large GPU makes 200 million multiplications in a microsecond, in which it moves 2.5 MB. A kernel takes at least 4.
constexpr std::int64_t kKernel = 800'000'000;
constexpr std::int64_t kByte = 80;
// Most other layers are fused into a neighbour.
constexpr std::int64_t kByteOfFusedLayer = 4;

Size bytes_of(const net::Network& network, const std::vector<int>& tensors) {
  Size bytes;
  for (const int id : tensors) {
    if (id == net::kAbsent) continue;
    const auto& [dtype, shape] = network.tensors[id];
    bytes = bytes + volume(shape) * static_cast<std::int64_t>(item_size(dtype));
  }
  return bytes;
}

Size multiplications(const net::Network& network, const net::Layer& layer) {
  const auto shape = [&](std::size_t input) { return network.tensors[layer.inputs.at(input)].shape; };
  const Size results = volume(network.tensors[layer.outputs.front()].shape);
  if (layer.kind == "matmul") return results * shape(0).back();
  if (layer.kind == "attention") return results * shape(1)[2] * 2;
  if (!net::one_of(layer.kind, {"convolution", "deconvolution"})) return 0;
  const Shape kernel = shape(1);
  return (layer.kind == "convolution" ? results : volume(shape(0))) * volume({kernel.begin() + 1, kernel.end()});
}

}  // namespace

Cost cost_of(const net::Network& network) {
  Cost cost{2 * kKernel, 0, bytes_of(network, network.inputs) + bytes_of(network, network.outputs)};
  // They are copied on their way in and out.
  cost.work = cost.bytes * (2 * kByte);
  for (const net::Layer& layer : network.layers) {
    if (net::one_of(layer.kind, {"constant", "reshape", "cast", "identity"})) continue;
    const Size products = multiplications(network, layer);
    const bool is_kernel = products != 0 || net::one_of(layer.kind, {"normalization", "group_normalization", "pooling",
                                                                     "softmax", "reduce"});
    if (is_kernel) cost.floor += kKernel;
    cost.work = cost.work + products + bytes_of(network, layer.outputs) * (is_kernel ? kByte : kByteOfFusedLayer);
  }
  return cost;
}

}  // namespace trtcore::padding
