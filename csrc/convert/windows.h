// Windows along one axis, gathered element by element: for pooling and resizing that TensorRT has no layer for.
#pragma once

#include "convert/op.h"

namespace trtcore::convert {

// Both tensors have the shape (windows, elements of the longest window).
struct Windows {
  // Where each element lies on the axis, as int64.
  Tensor places;
  // Whether the element counts. Those that do not may lie outside the axis.
  Tensor inside;
};

// 0, 1, ..., count - 1 as an int64 column.
Tensor column(net::Builder& builder, const Size& count);
// Windows of `length` elements, `step` apart, from the column `starts`. They are cut off at 0 and at `ends`.
Windows windows_from(const Tensor& starts, const Tensor& ends, const Size& length, std::int64_t step = 1);
// Holds int64 places within an axis of this length.
Tensor clamp_places(const Tensor& places, const Size& length);
// Shapes a table with a row for each window to broadcast against what `unfold` gives for x.
Tensor per_window(const Tensor& table, const Tensor& x, int axis);
// Replaces the axis by the two axes of the windows, with `fill` for the elements that do not count.
Tensor unfold(const Tensor& x, int axis, const Windows& windows, Scalar fill);

}  // namespace trtcore::convert
