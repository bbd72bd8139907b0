// Views that step through a tensor in other ways than a slice does.
#include <algorithm>

#include "convert/composed.h"
#include "convert/families.h"
#include "convert/indexing.h"

namespace trtcore::convert {
namespace {

// The position of each element of a view, in row-major storage.
Tensor positions(net::Builder& builder, const Shape& shape, const Shape& strides, const Size& offset) {
  const int rank = static_cast<int>(shape.size());
  Tensor result = builder.size(offset);
  for (int axis = 0; axis < rank; ++axis) {
    result = result + along_axis(iota(builder, shape[axis]) * builder.size(strides[axis]), axis, rank);
  }
  return result;
}

bool is_row_major(const Shape& shape, const Shape& strides) {
  Size expected = 1;
  for (std::size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected = expected * shape[axis];
  }
  return true;
}

// Capture has made the input of this and of as_strided_scatter a whole storage in row-major order.
Tensor as_strided(Op& op) {
  op.ignore({"size"});
  const Tensor x = op.tensor("self");
  const Tensor storage = flatten(x, 0, x.rank());
  const Shape strides = op.sizes("stride");
  const Size offset = op.size("storage_offset");
  if (is_row_major(op.shape(), strides)) return reshape(narrow(storage, 0, offset, volume(op.shape())), op.shape());
  return gather(storage, positions(op.builder(), op.shape(), strides, offset), 0);
}

Tensor overwritten(const Tensor& x, const Tensor& places, const Tensor& values) {
  const Tensor storage = flatten(x, 0, x.rank());
  const Tensor indices = held_within(flatten(places, 0, places.rank()), storage.size(0));
  return reshape(scatter_elements(storage, indices, reshape(values, indices.shape), 0), x.shape);
}

Tensor as_strided_scatter(Op& op) {
  const Tensor places = positions(op.builder(), op.sizes("size"), op.sizes("stride"), op.size("storage_offset"));
  return overwritten(op.tensor("self"), places, op.operand("src", op.dtype()));
}

// The diagonal of x, of this length, as the last axis.
Tensor diagonal_of(Op& op, const Tensor& x, const Size& length) {
  const int rows = op.axis("dim1", x.rank());
  const int columns = op.axis("dim2", x.rank());
  Axes order = leading({rows, columns}, x.rank());
  std::ranges::rotate(order, order.begin() + 2);
  const int last = x.rank() - 2;
  const Size offset = op.size("offset");
  const Size start = max(offset, 0) + max(-offset, 0) * x.size(columns);
  return narrow(flatten(permute(x, order), last, x.rank()), last, start, length, x.size(columns) + 1);
}

Tensor diagonal_scatter(Op& op) {
  const Tensor x = op.tensor("self");
  const Tensor values = op.operand("src", op.dtype());
  const Tensor everywhere = reshape(iota(op.builder(), volume(x.shape)), x.shape);
  return overwritten(x, diagonal_of(op, everywhere, values.size(-1)), values);
}

Tensor unfold(Op& op) {
  const Tensor x = op.tensor("self");
  const int axis = op.axis("dimension", x.rank());
  const Size size = op.size("size");
  const Size step = op.size("step");
  if (x.rank() == 0) return op.tensor("self");
  const Tensor windows = gather(x, positions(op.builder(), {op.shape()[axis], size}, {step, 1}, 0), axis);
  Axes order = net::axis_range(0, windows.rank());
  std::rotate(order.begin() + axis + 1, order.begin() + axis + 2, order.end());
  return permute(windows, order);
}

}  // namespace

void add_strided(Registry& registry) {
  registry.add({"as_strided"}, as_strided);
  registry.add({"as_strided_scatter"}, as_strided_scatter);
  registry.add({"diagonal"}, [](Op& op) { return diagonal_of(op, op.tensor("self"), op.shape().back()); });
  registry.add({"diagonal_scatter"}, diagonal_scatter);
  registry.add({"unfold"}, unfold);
}

}  // namespace trtcore::convert
