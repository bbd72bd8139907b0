#include "network/transposes.h"

#include "network/workarounds.h"

namespace trtcore::net {

std::optional<Permuted> as_permuted(const Tensor& x) {
  const Layer* layer = x.builder->producer(x);
  if (layer == nullptr || layer->kind != "permute") return std::nullopt;
  const auto& order = std::get<Ints>(layer->attributes.at("order"));
  return Permuted{x.builder->tensor(layer->inputs.front()), {order.begin(), order.end()}};
}

std::optional<Permuted> as_permuted_rows(const Tensor& x) {
  auto permuted = as_permuted(x);
  return permuted && permuted->order.back() == x.rank() - 1 ? permuted : std::nullopt;
}

std::optional<Permuted> as_permuted_product(const Tensor& x) {
  auto permuted = as_permuted_rows(x);
  return permuted && workaround::stack_behind(permuted->source) ? permuted : std::nullopt;
}

std::optional<Tensor> normalized_as_image(const Tensor& x, const Axes& order) {
  Builder& builder = *x.builder;
  const Layer* found = builder.producer(x);
  if (order != Axes{0, 3, 1, 2} || found == nullptr || found->kind != "normalization") return std::nullopt;
  const Layer norm = *found;
  if (std::get<Ints>(norm.attributes.at("axes")) != Ints{3}) return std::nullopt;
  const auto moved = [&](int input) { return permute(builder.tensor(norm.inputs[input]), order); };
  const Tensor image = moved(0);
  const Tensor scale = moved(1);
  return normalization(image, scale, moved(2), {1}, std::get<double>(norm.attributes.at("epsilon")));
}

Axes inverse(const Axes& order) {
  Axes undone(order.size());
  for (int axis = 0; axis < std::ssize(order); ++axis) undone[order[axis]] = axis;
  return undone;
}

}  // namespace trtcore::net
