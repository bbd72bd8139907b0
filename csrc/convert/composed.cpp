#include "convert/composed.h"

#include <cmath>

namespace trtcore::convert {
namespace {

bool may_hold_nan(const Tensor& x) {
  if (!is_float(x.dtype)) return false;
  const auto weights = x.builder->weights(x);
  return !weights || weights->count() != 1 || std::isnan(weights->at(0).real());
}

}  // namespace

Tensor widened(const Tensor& x) { return cast(x, math_dtype(x.dtype)); }

Tensor numeric(const Tensor& x) { return x.dtype == DType::Bool ? cast(x, DType::Int32) : x; }

Tensor is_nan(const Tensor& x) {
  return is_float(x.dtype) ? unary("ISNAN", x) : full(*x.builder, x.shape, DType::Bool, false);
}

Tensor extreme(const std::string& operation, const Tensor& a, const Tensor& b) {
  if (a.dtype == DType::Bool) return operation == "MAX" ? a | b : a & b;
  Tensor result = elementwise(operation, a, b);
  for (const Tensor& side : {a, b}) {
    if (may_hold_nan(side)) result = select(is_nan(side), side, result);
  }
  return result;
}

Tensor extreme_along(const std::string& operation, const Tensor& x, const Axes& axes, bool keep_axes) {
  const Tensor result = cast(reduce(operation, numeric(x), axes, keep_axes), x.dtype);
  return may_hold_nan(x) ? select(any_along(is_nan(x), axes, keep_axes), like(x, kNaN), result) : result;
}

Tensor combined(const std::string& operation, const Tensor& a, const Tensor& b) {
  return operation == "MIN" || operation == "MAX" ? extreme(operation, a, b) : elementwise(operation, a, b);
}

Tensor neutral(const std::string& operation, const Tensor& x) {
  if (operation == "SUM" || operation == "PROD") return like(x, operation == "SUM" ? 0 : 1);
  if (is_float(x.dtype)) return like(x, operation == "MAX" ? -kInfinity : kInfinity);
  const std::int64_t largest =
      x.dtype == DType::Int32 ? std::numeric_limits<std::int32_t>::max() : std::numeric_limits<std::int64_t>::max();
  return like(x, operation == "MAX" ? -largest - 1 : largest);
}

Tensor delayed(const Tensor& x, int axis, std::int64_t distance, const Tensor& fill) {
  Shape start(x.rank(), 0);
  start[axis] = -distance;
  return slice(x, start, x.shape, Shape(x.rank(), 1), "FILL", fill);
}

Tensor any_along(const Tensor& x, const Axes& axes, bool keep_axes) {
  return reduce(x.empty() ? "SUM" : "MAX", numeric(cast(x, DType::Bool)), axes, keep_axes) > 0;
}

// Near 0 both functions use their series, since TensorRT may simplify the usual (1 + x) - 1 correction away.
Tensor log1p(const Tensor& x) {
  const Tensor z = x / (x + 2);
  const Tensor square = z * z;
  const Tensor series = z * (((square * (2.0 / 7) + 2.0 / 5) * square + 2.0 / 3) * square + 2);
  return select(unary("ABS", x) < 0.25, series, unary("LOG", x + 1));
}

Tensor expm1(const Tensor& x) {
  Tensor series = x * (1.0 / 6) + 1;
  for (int order = 5; order >= 2; --order) series = series * x * (1.0 / order) + 1;
  return select(unary("ABS", x) < 0.25, series * x, unary("EXP", x) - 1);
}

Tensor truncate(const Tensor& x) { return select(x < 0, unary("CEIL", x), unary("FLOOR", x)); }

Tensor along_axis(const Tensor& vector, int axis, int rank) {
  Shape shape(rank, 1);
  shape.at(axis) = volume(vector.shape);
  return reshape(vector, shape);
}

Size from_front(const net::Builder& builder, const Size& position, const Size& length) {
  const Interval range = builder.bounds(position);
  if (range.low >= 0) return position;
  return position + (range.high < 0 ? length : length * is_less(position, 0));
}

Size slice_start(const net::Builder& builder, const Size& start, const Size& length) {
  const std::int64_t longest = builder.bounds(length).high;
  if (start.known() && (start.value() >= longest || start.value() <= -longest)) return start.value() < 0 ? 0 : length;
  Size position = from_front(builder, start, length);
  if (builder.bounds(position).low < 0) position = max(position, 0);
  return builder.bounds(length - position).low < 0 ? min(position, length) : position;
}

}  // namespace trtcore::convert
