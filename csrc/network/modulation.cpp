#include "network/modulation.h"

#include <algorithm>

#include "network/rules.h"

namespace trtcore::net {
namespace {

// With fewer rows or fewer cuts, two more kernels cost more than they save.
constexpr std::int64_t kLeastRows = 256;
constexpr std::int64_t kLeastCuts = 3;
// Enough for 1 + scale, with its reshapes and casts.
constexpr int kMostBetween = 6;

// The tensor that `id` is cut from, perhaps before some pointwise layers; or kAbsent.
int source_of_cut(Builder& builder, int id, int reach = kMostBetween) {
  const Layer* layer = builder.producer(builder.tensor(id));
  if (layer == nullptr || reach < 0) return kAbsent;
  if (layer->kind == "slice") return builder.producer(builder.tensor(layer->inputs[0])) ? layer->inputs[0] : kAbsent;
  if (!one_of(layer->kind, {"reshape", "cast", "elementwise"})) return kAbsent;
  for (const int input : layer->inputs) {
    if (const int source = source_of_cut(builder, input, reach - 1); source != kAbsent) return source;
  }
  return kAbsent;
}

}  // namespace

Tensor cut_beforehand(const Tensor& operand, const Shape& result) {
  Builder& builder = *operand.builder;
  Size rows = 1;
  int repeated = 0;
  for (int axis = 0; axis < operand.rank(); ++axis) {
    if (operand.size(axis) != 1 || result[axis] == 1) continue;
    rows = rows * result[axis];
    repeated = axis;
  }
  const bool is_modulation = is_float(operand.dtype) && rows != 1 && builder.bounds(rows).high >= kLeastRows;
  const int source = is_modulation ? source_of_cut(builder, operand.id) : kAbsent;
  if (source == kAbsent || !builder.has_layer("cumulative")) return operand;
  const auto cuts = [&](const Layer& layer) { return layer.kind == "slice" && layer.inputs[0] == source; };
  const auto separates = [&](const Layer& layer) {
    return layer.kind == "cumulative" && source_of_cut(builder, layer.inputs[0]) == source;
  };
  if (std::ranges::count_if(builder.layers(), cuts) < kLeastCuts || std::ranges::any_of(builder.layers(), separates)) {
    return operand;
  }
  return cumulative_sum(operand, repeated);
}

}  // namespace trtcore::net
