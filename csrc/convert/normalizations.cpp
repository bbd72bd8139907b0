#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

struct Statistics {
  Tensor mean;
  Tensor inverse_deviation;
};

Tensor inverse_root(const Tensor& variance, double epsilon) {
  return unary("RECIP", unary("SQRT", variance + epsilon));
}

// In float32, with the reduced axes kept.
Statistics statistics(const Tensor& input, const Axes& axes, double epsilon) {
  const Tensor x = widened(input);
  const Tensor mean = reduce("AVG", x, axes, true);
  const Tensor centred = x - mean;
  return {mean, inverse_root(reduce("AVG", centred * centred, axes, true), epsilon)};
}

// Applies the optional weight and bias along the channel axis.
Tensor per_channel(Op& op, Tensor x) {
  if (op.has("weight")) x = x * along_axis(op.operand("weight", x.dtype), 1, x.rank());
  if (op.has("bias")) x = x + along_axis(op.operand("bias", x.dtype), 1, x.rank());
  return x;
}

// Normalises the axes from `first` on, with TensorRT's own layer where their sizes are fixed.
Tensor normalize_tail(const Tensor& x, int first, const Tensor& scale, const Tensor& bias, double epsilon) {
  const Shape tail(x.shape.begin() + first, x.shape.end());
  const auto parameter = [&](const Tensor& given, int absent) {
    return with_rank(given.present() ? given : full(*x.builder, tail, x.dtype, absent), x.rank());
  };
  if (first == 0) return squeeze(normalize_tail(unsqueeze(x, 0), 1, scale, bias, epsilon), 0);
  const Axes axes = net::axis_range(first, x.rank());
  if (known(tail)) return normalization(x, parameter(scale, 1), parameter(bias, 0), axes, epsilon);
  const auto [mean, inverse] = statistics(x, axes, epsilon);
  return (widened(x) - mean) * inverse * widened(parameter(scale, 1)) + widened(parameter(bias, 0));
}

// Normalises each (batch, group) row of `rows`, which has three axes.
Tensor normalize_rows(const Tensor& rows, double epsilon) {
  const auto parameter = [&](int value) {
    const std::int64_t groups = rows.size(1).value();
    return rows.builder->constant(Weights::of(rows.dtype, Ints(groups, value)), {1, groups, 1});
  };
  return normalization(rows, parameter(1), parameter(0), {2}, epsilon);
}

Tensor normalize_groups(Op& op, const Tensor& x, const Tensor& rows, double epsilon) {
  const bool fits_layer = x.builder->has_layer("group_normalization") && is_half(x.dtype) && x.rank() == 4;
  if (!fits_layer || x.empty() || op.promoted({"input", "weight", "bias"}) != x.dtype) {
    return per_channel(op, reshape(normalize_rows(widened(rows), epsilon), x.shape));
  }
  // TensorRT fuses the activation that follows into this layer, but not across a cast.
  const auto parameter = [&](const std::string& name, int absent) {
    const Weights alike = Weights::of(x.dtype, Ints(x.size(1).value(), absent));
    return along_axis(op.has(name) ? op.tensor(name) : x.builder->constant(alike, {alike.count()}), 1, x.rank());
  };
  const Tensor scale = parameter("weight", 1);
  return group_normalization(x, scale, parameter("bias", 0), rows.size(1).value(), epsilon);
}

Results layer_norm(Op& op) {
  // Parameters wider than the input keep their precision.
  const DType dtype = op.promoted({"input", "weight", "bias"});
  const Tensor x = op.operand("input", dtype);
  const int first = x.rank() - static_cast<int>(op.sizes("normalized_shape").size());
  const double epsilon = op.real("eps");
  const auto [mean, inverse] = statistics(x, net::axis_range(first, x.rank()), epsilon);
  return {normalize_tail(x, first, op.operand("weight", dtype), op.operand("bias", dtype), epsilon), mean, inverse};
}

Results group_norm(Op& op) {
  op.ignore({"N", "C"});
  const Tensor x = op.tensor("input");
  const std::int64_t groups = op.integer("group");
  const Tensor rows = reshape(x, {x.size(0), groups, op.size("HxW") * (x.size(1).value() / groups)});
  const double epsilon = op.real("eps");
  const auto [mean, inverse] = statistics(rows, {2}, epsilon);
  return {normalize_groups(op, x, rows, epsilon), squeeze(mean, 2), squeeze(inverse, 2)};
}

Results batch_norm(Op& op) {
  op.ignore({"momentum"});
  const Tensor x = widened(op.tensor("input"));
  const Tensor mean = along_axis(op.operand("running_mean", x.dtype), 1, x.rank());
  const Tensor variance = along_axis(op.operand("running_var", x.dtype), 1, x.rank());
  return per_channel(op, (x - mean) * inverse_root(variance, op.real("eps")));
}

// Batch norm without running statistics, which is also how PyTorch expresses some instance norms.
Results batch_statistics_norm(Op& op) {
  op.ignore({"momentum"});
  require(op.flag("training"), "it has no statistics to use");
  const Tensor x = widened(op.tensor("input"));
  Axes axes = net::axis_range(2, x.rank());
  axes.insert(axes.begin(), 0);
  const auto [mean, inverse] = statistics(x, axes, op.real("eps"));
  return {per_channel(op, (x - mean) * inverse), reshape(mean, {x.size(1)}), reshape(inverse, {x.size(1)})};
}

}  // namespace

void add_normalizations(Registry& registry) {
  registry.add({"native_layer_norm"}, layer_norm);
  registry.add({"native_group_norm"}, group_norm);
  registry.add({"_native_batch_norm_legit_no_training"}, batch_norm);
  registry.add({"_native_batch_norm_legit.no_stats"}, batch_statistics_norm);
}

}  // namespace trtcore::convert
