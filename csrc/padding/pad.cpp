#include "padding/pad.h"

#include <algorithm>
#include <limits>

#include "network/workarounds.h"
#include "padding/rules.h"

namespace trtcore::padding {
namespace {

// The builder's time grows faster than the number of layers, and is spent again for each bucket. So a network may grow
// by half, or by this many layers. Those that grow more normalise many images, whose masks also slow every call.
constexpr std::size_t kFewLayers = 500;

Rule rule_for(const std::string& kind) {
  static const Rules rules = [] {
    Rules all;
    for (const auto add : {add_arithmetic_rules, add_movement_rules, add_neural_rules}) add(all);
    return all;
  }();
  require(rules.contains(kind), "padding has no rule for TensorRT's ", kind, " layer");
  return rules.at(kind);
}

void require_elements(const net::Network& network, const Domain& domain) {
  for (const auto* ports : {&network.inputs, &network.outputs}) {
    for (const int id : *ports) {
      for (const Size& size : network.tensors[id].shape) require(domain.is_positive(size), "a tensor may be empty");
    }
  }
}

// A cast to bytes must stay the last layer of an output, so the gaps are closed before it.
std::vector<Padded> results_of(Step& step) {
  const bool gives_bytes =
      step.layer.kind == "cast" && step.network.tensors[step.layer.outputs[0]].dtype == DType::UInt8;
  if (gives_bytes) step.inputs.front() = step.padder.compacted(step.inputs.front());
  return step.layer.kind == "identity" ? step.inputs : rule_for(step.layer.kind)(step);
}

}  // namespace

net::Network pad(const net::Network& network, const std::vector<std::string>& symbols, const Domain& domain,
                 const net::Limits& limits) {
  require_elements(network, domain);
  for (const std::string& name : symbols) {
    require(domain.ranges().at(name).high <= std::numeric_limits<std::int32_t>::max(), "a size may not fit 32 bits");
  }
  net::Builder builder(domain.ranges(), limits);
  std::map<int, Padded> tensors{{net::kAbsent, {}}};
  for (const int id : network.inputs) {
    const auto& [dtype, shape] = network.tensors[id];
    require(std::ranges::all_of(shape, [&](const Size& size) { return domain.grows(size); }),
            "an input of the engine may shrink when the model's inputs grow");
    tensors[id] = {builder.input(dtype, shape), plain_layout(shape, domain)};
  }
  const Tensor sizes = builder.input(DType::Int32, {std::ssize(symbols)});
  Padder padder(domain, sizes, symbols);
  const StatedSizes stated(network);

  for (const net::Layer& layer : network.layers) {
    builder.set_origin(layer.origin);
    Step step{network, layer, stated, padder, {}};
    for (const int id : layer.inputs) step.inputs.push_back(tensors.at(id));
    try {
      const std::vector<Padded> results = results_of(step);
      for (std::size_t at = 0; at < layer.outputs.size(); ++at) tensors[layer.outputs[at]] = results.at(at);
    } catch (const Unsupported& refusal) {
      throw Unsupported(layer.origin, ": ", refusal.message());
    }
  }
  std::vector<Tensor> outputs;
  outputs.reserve(network.outputs.size());
  for (const int id : network.outputs) outputs.push_back(padder.compacted(tensors.at(id)));
  for (const Tensor& input : builder.inputs_used_for_shape_only(outputs)) {
    require(outputs.front().dtype != DType::UInt8, "only the shape of an input is used");
    outputs.front() = net::workaround::reading_elements(outputs.front(), input);
  }

  net::Network padded = builder.finish(outputs);
  const std::size_t before = network.layers.size();
  require(padded.layers.size() <= before + std::max(before / 2, kFewLayers), "its ", before, " layers would become ",
          padded.layers.size(), ", which would take too long to build");
  // The masks may have needed more size inputs.
  padded.size_inputs.insert(padded.size_inputs.begin(), network.size_inputs.begin(), network.size_inputs.end());
  std::erase(padded.inputs, sizes.id);
  padded.inputs.push_back(sizes.id);
  return padded;
}

}  // namespace trtcore::padding
