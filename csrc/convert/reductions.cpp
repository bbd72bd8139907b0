#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

// The axes in "dim". For most operators none means all.
Axes reduced_axes(Op& op, const Tensor& x) {
  const Axes axes = op.axes("dim", x.rank());
  return axes.empty() || x.rank() == 0 ? net::axis_range(0, x.rank()) : axes;
}

Converter accumulate(const std::string& operation) {
  return [=](Op& op) {
    op.ignore({"dtype"});
    const Tensor x = numeric(op.operand("self", op.dtype()));
    // TensorRT sums half types in float32, as PyTorch does; it promises nothing for products.
    return reduce(operation, operation == "PROD" ? widened(x) : x, reduced_axes(op, x), op.flag("keepdim"));
  };
}

Converter extreme_value(const std::string& operation) {
  return [=](Op& op) {
    const Tensor x = op.tensor("self");
    return extreme_along(operation, x, reduced_axes(op, x), op.flag("keepdim"));
  };
}

// The extreme along one axis and the first place that holds it. A NaN wins.
Results locate(const std::string& operation, const Tensor& x, int axis) {
  const Tensor best = extreme_along(operation, x, {axis}, true);
  const Tensor places = along_axis(cast(iota(*x.builder, x.size(axis)), DType::Int32), axis, x.rank());
  const Tensor last = like(places, std::numeric_limits<std::int32_t>::max());
  const Tensor found = is_float(x.dtype) ? equal(x, best) | is_nan(x) : equal(x, best);
  return {best, reduce("MIN", select(found, places, last), {axis}, true)};
}

Converter extreme_place(const std::string& operation, bool with_value) {
  return [=](Op& op) -> Results {
    op.ignore({"keepdim"});
    const Tensor x = op.tensor("self");
    const Results both = op.has("dim") ? locate(operation, with_rank(x, 1), op.axis("dim", x.rank()))
                                       : locate(operation, reshape(x, {volume(x.shape)}), 0);
    const Tensor place = reshape(both[1], op.shape());
    return with_value ? Results{reshape(both[0], op.shape()), place} : Results(place);
  };
}

Converter quantify(bool all) {
  return [=](Op& op) {
    const Tensor x = op.operand("self", DType::Bool);
    // Here an empty list of axes reduces nothing.
    const Axes axes = op.has("dim") && op.axes("dim", x.rank()).empty() ? Axes{} : reduced_axes(op, x);
    const Tensor found = any_along(all ? !x : x, axes, op.flag("keepdim"));
    return all ? !found : found;
  };
}

Results variance_and_mean(Op& op) {
  const Tensor x = widened(op.tensor("self"));
  const Axes axes = reduced_axes(op, x);
  Size count = 1;
  for (const int axis : axes) count = count * x.size(axis);
  const Tensor mean = reduce("AVG", x, axes, true);
  const Tensor centred = x - mean;
  const Tensor freedom = cast(op.builder().size(count), x.dtype) - (op.has("correction") ? op.real("correction") : 1);
  const Tensor squares = reduce("SUM", centred * centred, axes, op.flag("keepdim"));
  return {squares / activation("RELU", freedom), reshape(mean, squares.shape)};
}

Tensor vector_norm(Op& op) {
  op.ignore({"dtype"});
  const Tensor x = unary("ABS", op.operand("self", math_dtype(op.dtype())));
  const Axes axes = reduced_axes(op, x);
  const bool keep = op.flag("keepdim");
  const double order = op.real("ord");
  if (order == kInfinity || order == -kInfinity) return extreme_along(order > 0 ? "MAX" : "MIN", x, axes, keep);
  if (order == 0) return reduce("SUM", cast(!equal(x, 0), x.dtype), axes, keep);
  if (order == 1) return reduce("SUM", x, axes, keep);
  if (order == 2) return unary("SQRT", reduce("SUM", x * x, axes, keep));
  return elementwise("POW", reduce("SUM", elementwise("POW", x, like(x, order)), axes, keep), like(x, 1 / order));
}

}  // namespace

void add_reductions(Registry& registry) {
  registry.add({"sum", "sum.dim_IntList"}, accumulate("SUM"));
  registry.add({"mean", "mean.dim"}, accumulate("AVG"));
  registry.add({"prod", "prod.dim_int"}, accumulate("PROD"));
  registry.add({"max", "amax"}, extreme_value("MAX"));
  registry.add({"min", "amin"}, extreme_value("MIN"));
  registry.add({"max.dim"}, extreme_place("MAX", true));
  registry.add({"min.dim"}, extreme_place("MIN", true));
  registry.add({"argmax"}, extreme_place("MAX", false));
  registry.add({"argmin"}, extreme_place("MIN", false));
  registry.add({"any", "any.dim", "any.dims"}, quantify(false));
  registry.add({"all", "all.dim", "all.dims"}, quantify(true));
  registry.add({"var.correction", "var_mean.correction"}, variance_and_mean);
  registry.add({"std.correction"}, [](Op& op) { return unary("SQRT", variance_and_mean(op).front()); });
  registry.add({"linalg_vector_norm"}, vector_norm);
}

}  // namespace trtcore::convert
