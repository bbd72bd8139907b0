#include <algorithm>
#include <cmath>
#include <map>
#include <span>

#include "graph/passes.h"

namespace trtcore::graph {
namespace {

using Reals = std::vector<float>;

const Value* value_of(const Graph& graph, const Node& node, std::string_view name) {
  const auto* ref = std::get_if<ValueRef>(&node.argument(name)->value);
  return ref != nullptr ? &graph.values[ref->id] : nullptr;
}

// The elements of a constant argument, `count` times `absent` for None, and nothing if it is computed.
Reals reals(const Graph& graph, const Node& node, std::string_view name, std::size_t count, float absent) {
  const Value* value = value_of(graph, node, name);
  if (value == nullptr) {
    Reals filled(count, absent);
    return filled;
  }
  return value->constant ? value->constant->floats() : Reals{};
}

// Nothing if folding has pushed the values out of the type's range, at either end.
std::optional<Weights> stored(const Reals& exact, DType dtype) {
  constexpr double kSquaredError = 1e-4;
  Weights weights = Weights::owning(exact).to(dtype);
  const Reals rounded = weights.floats();
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < exact.size(); ++i) {
    const double value = exact[i];
    error += (rounded[i] - value) * (rounded[i] - value);
    size += value * value;
  }
  if (!std::isfinite(error) || error > kSquaredError * size) return std::nullopt;
  return weights;
}

bool fold(Graph& graph, Node& convolution, const Node& norm) {
  const Value original = *value_of(graph, convolution, "weight");
  const auto* epsilon = std::get_if<double>(&norm.argument("eps")->value);
  if (!original.constant || epsilon == nullptr || std::get<bool>(convolution.argument("transposed")->value)) {
    return false;
  }
  // The model has rounded these weights, and they would no longer fit its scales.
  if (!convolution.treatment.quantization.scales.empty()) return false;
  const auto channels = static_cast<std::size_t>(original.shape[0].value());
  Reals kernel = reals(graph, convolution, "weight", 0, 0);
  Reals bias = reals(graph, convolution, "bias", channels, 0);
  const Reals scale = reals(graph, norm, "weight", channels, 1);
  const Reals shift = reals(graph, norm, "bias", channels, 0);
  const Reals mean = reals(graph, norm, "running_mean", channels, 0);
  const Reals variance = reals(graph, norm, "running_var", channels, 1);
  if (kernel.empty() || bias.empty() || scale.empty() || shift.empty() || mean.empty() || variance.empty()) {
    return false;
  }

  const std::size_t length = kernel.size() / channels;
  for (std::size_t channel = 0; channel < channels; ++channel) {
    const double factor = scale[channel] / std::sqrt(variance[channel] + *epsilon);
    for (float& each : std::span(kernel).subspan(channel * length, length)) each = static_cast<float>(each * factor);
    bias[channel] = static_cast<float>(((double{bias[channel]} - mean[channel]) * factor) + shift[channel]);
  }
  const auto new_kernel = stored(kernel, original.dtype);
  const auto new_bias = stored(bias, original.dtype);
  if (!new_kernel || !new_bias) return false;

  convolution.set("weight", {ValueRef{graph.add({original.dtype, original.shape, new_kernel, {}})}});
  convolution.set("bias", {ValueRef{graph.add({original.dtype, {original.shape[0]}, new_bias, {}})}});
  convolution.outputs = {norm.outputs[0]};
  if (norm.treatment.narrow == DType::Float32) convolution.treatment.narrow = DType::Float32;
  return true;
}

}  // namespace

void fold_batch_norms(Graph& graph) {
  const std::vector<int> uses = graph.use_counts();
  std::map<int, std::size_t> convolutions;
  std::vector<Node> kept;
  for (Node& node : graph.nodes) {
    if (node.op == "aten.convolution") convolutions[node.outputs[0]] = kept.size();
    if (node.op == "aten._native_batch_norm_legit_no_training") {
      const int input = std::get<ValueRef>(node.argument("input")->value).id;
      const auto source = convolutions.find(input);
      const bool statistics_read = uses[node.outputs[1]] + uses[node.outputs[2]] > 0;
      if (source != convolutions.end() && uses[input] == 1 && !statistics_read &&
          fold(graph, kept[source->second], node)) {
        continue;
      }
    }
    kept.push_back(std::move(node));
  }
  graph.nodes = std::move(kept);
}

}  // namespace trtcore::graph
