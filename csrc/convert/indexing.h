// PyTorch's indexing by tensors, as reading and writing share it.
#pragma once

#include "convert/op.h"

namespace trtcore::convert {

// What `x[indices]` addresses.
struct Addressed {
  // The axes that have an index, in order.
  Axes axes;
  // The indices, broadcast and combined into positions among those axes flattened.
  Tensor places;

  // Where the axes of `places` stand in the result: in place of adjacent axes, and otherwise first.
  int position() const { return axes.back() - axes.front() + 1 == std::ssize(axes) ? axes.front() : 0; }
};

// For integer indices, of which some may be absent. Each is checked against its axis.
Addressed address(Checks& checks, const Tensor& x, const std::vector<Tensor>& indices);
// The order of axes that puts `axes` first and keeps the others as they are.
Axes leading(const Axes& axes, int rank);
// The permutation that undoes `order`.
Axes inverse(const Axes& order);
// The sizes of the axes from `first` up to, but without, `last`.
Shape sizes_of(const Tensor& x, int first, int last);
// Makes one axis of those from `first` up to, but without, `last`.
Tensor flatten(const Tensor& x, int first, int last);
// The start of x, with this shape.
Tensor corner(const Tensor& x, const Shape& shape);
// A user's indices for a gather. TensorRT leaves negative ones undefined along an axis whose length changes.
Tensor readable(const Tensor& indices, const Size& length);
// Integers held between 0 and `length - 1`.
Tensor held_within(const Tensor& places, const Size& length);

}  // namespace trtcore::convert
