// Operations with PyTorch's meaning that several families build from layers.
#pragma once

#include <limits>

#include "convert/op.h"

namespace trtcore::convert {

inline constexpr double kInfinity = std::numeric_limits<double>::infinity();
inline constexpr double kNaN = std::numeric_limits<double>::quiet_NaN();

// float32 for the half types; other tensors are unchanged.
Tensor widened(const Tensor& x);
// int32 for bool, on which TensorRT does no arithmetic; other tensors are unchanged.
Tensor numeric(const Tensor& x);
// For any type.
Tensor is_nan(const Tensor& x);
// "MIN" or "MAX" of two tensors of any one type. A NaN wins.
Tensor extreme(const std::string& operation, const Tensor& a, const Tensor& b);
// "MIN" or "MAX" along axes, for any type. A NaN wins.
Tensor extreme_along(const std::string& operation, const Tensor& x, const Axes& axes, bool keep_axes);
// "SUM", "PROD", "MIN" or "MAX" of two tensors. A NaN wins.
Tensor combined(const std::string& operation, const Tensor& a, const Tensor& b);
// The constant, with the type of x, that one of those operations leaves every value unchanged by.
Tensor neutral(const std::string& operation, const Tensor& x);
// x moved `distance` places along an axis, with `fill` in the gap.
Tensor delayed(const Tensor& x, int axis, std::int64_t distance, const Tensor& fill);
// Whether any element along the axes is not zero.
Tensor any_along(const Tensor& x, const Axes& axes, bool keep_axes);
// log(1 + x), accurate near 0.
Tensor log1p(const Tensor& x);
// exp(x) - 1, accurate near 0.
Tensor expm1(const Tensor& x);
// Rounds floats toward zero.
Tensor truncate(const Tensor& x);
// A vector shaped to broadcast along one axis of a tensor of this rank.
Tensor along_axis(const Tensor& vector, int axis, int rank);
// A position along an axis of this length, where a negative one counts from the end.
Size from_front(const net::Builder& builder, const Size& position, const Size& length);
// The first element of a Python slice: from the front, and held within the axis.
Size slice_start(const net::Builder& builder, const Size& start, const Size& length);

}  // namespace trtcore::convert
