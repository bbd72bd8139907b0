#include "padding/pad.h"

#include <algorithm>
#include <limits>

#include "network/workarounds.h"
#include "padding/rules.h"

namespace trtcore::padding {
namespace {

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

// The last layer of an output only copies or casts it. A cast to bytes must stay last, so the gaps are closed before.
Tensor output_of(Step& step) {
  step.inputs.front() = step.padder.compacted(step.inputs.front());
  return step.layer.kind == "identity" ? step.inputs.front() : step.again({}).front();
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

  std::vector<Tensor> outputs;
  for (const net::Layer& layer : network.layers) {
    builder.set_origin(layer.origin);
    Step step{network, layer, stated, padder, {}};
    for (const int id : layer.inputs) step.inputs.push_back(tensors.at(id));
    try {
      if (std::ranges::find(network.outputs, layer.outputs.front()) != network.outputs.end()) {
        outputs.push_back(output_of(step));
        continue;
      }
      const std::vector<Padded> results = rule_for(layer.kind)(step);
      for (std::size_t at = 0; at < layer.outputs.size(); ++at) tensors[layer.outputs[at]] = results.at(at);
    } catch (const Unsupported& refusal) {
      throw Unsupported(layer.origin, ": ", refusal.message());
    }
  }
  for (const Tensor& input : builder.inputs_used_for_shape_only(outputs)) {
    require(outputs.front().dtype != DType::UInt8, "only the shape of an input is used");
    outputs.front() = net::workaround::reading_elements(outputs.front(), input);
  }

  net::Network padded = builder.finish(outputs);
  // The masks may have needed more size inputs.
  padded.size_inputs.insert(padded.size_inputs.begin(), network.size_inputs.begin(), network.size_inputs.end());
  std::erase(padded.inputs, sizes.id);
  padded.inputs.push_back(sizes.id);
  return padded;
}

}  // namespace trtcore::padding
