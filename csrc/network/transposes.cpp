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

Axes inverse(const Axes& order) {
  Axes undone(order.size());
  for (int axis = 0; axis < std::ssize(order); ++axis) undone[order[axis]] = axis;
  return undone;
}

}  // namespace trtcore::net
