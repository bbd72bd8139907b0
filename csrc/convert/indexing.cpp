// Operators that read elements at computed positions.
#include "convert/indexing.h"

#include <algorithm>

#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

Tensor counted_forwards(const Tensor& index, const Tensor& length) { return select(index < 0, index + length, index); }

}  // namespace

Addressed address(Checks& checks, const Tensor& x, const std::vector<Tensor>& indices) {
  Addressed result;
  for (int axis = 0; axis < std::ssize(indices); ++axis) {
    if (!indices[axis].present()) continue;
    require(indices[axis].dtype != DType::Bool, "the number of elements that its mask picks depends on data");
    checks.require_index(indices[axis], x.size(axis), Negative::FromEnd);
    const Tensor index = cast(indices[axis], DType::Int64);
    const Tensor length = x.builder->size(x.size(axis));
    const Tensor place = counted_forwards(index, length);
    result.places = result.axes.empty() ? place : result.places * length + place;
    result.axes.push_back(axis);
  }
  require(!result.axes.empty(), "it has no index");
  return result;
}

Axes leading(const Axes& axes, int rank) {
  Axes order = axes;
  for (int axis = 0; axis < rank; ++axis) {
    if (std::ranges::find(axes, axis) == axes.end()) order.push_back(axis);
  }
  return order;
}

Axes inverse(const Axes& order) {
  Axes result(order.size());
  for (int axis = 0; axis < std::ssize(order); ++axis) result[order[axis]] = axis;
  return result;
}

Shape sizes_of(const Tensor& x, int first, int last) { return {x.shape.begin() + first, x.shape.begin() + last}; }

Tensor flatten(const Tensor& x, int first, int last) {
  Shape shape = sizes_of(x, 0, first);
  shape.push_back(volume(sizes_of(x, first, last)));
  shape.insert(shape.end(), x.shape.begin() + last, x.shape.end());
  return reshape(x, shape);
}

Tensor corner(const Tensor& x, const Shape& shape) { return slice(x, Shape(x.rank(), 0), shape, Shape(x.rank(), 1)); }

Tensor readable(const Tensor& indices, const Size& length) {
  if (length.known()) return indices;
  const Tensor index = cast(indices, DType::Int64);
  const Tensor end = indices.builder->size(length);
  const Tensor place = counted_forwards(index, end);
  return select(place < 0, end, place);
}

Tensor held_within(const Tensor& places, const Size& length) {
  const Tensor last = cast(places.builder->size(length - 1), places.dtype);
  return elementwise("MAX", elementwise("MIN", places, last), like(places, 0));
}

namespace {

Tensor read(const Tensor& x, const Tensor& indices, int axis) {
  return gather(x, readable(indices, x.size(axis)), axis);
}

Tensor embedding(Op& op) {
  op.ignore({"padding_idx", "scale_grad_by_freq", "sparse"});
  const Tensor table = op.tensor("weight");
  const Tensor indices = op.tensor("indices");
  op.checks().require_index(indices, table.size(0), Negative::Refused);
  return read(table, indices, 0);
}

Tensor index_select(Op& op) {
  const Tensor x = with_rank(op.tensor("self"), 1);
  const Tensor indices = op.tensor("index");
  const int axis = op.axis("dim", x.rank());
  op.checks().require_index(indices, x.size(axis), Negative::Refused);
  return reshape(read(x, with_rank(indices, 1), axis), op.shape());
}

Tensor index(Op& op) {
  Tensor x = op.tensor("self");
  const std::vector<Tensor> indices = op.tensors("indices");
  const Addressed addressed = address(op.checks(), x, indices);
  const int count = static_cast<int>(addressed.axes.size());
  const int position = addressed.position();
  if (count == 1) return read(x, indices[position], position);
  if (position == 0) x = permute(x, leading(addressed.axes, x.rank()));
  return read(flatten(x, position, position + count), addressed.places, position);
}

Tensor gathered(Op& op) {
  op.ignore({"sparse_grad"});
  const Tensor x = with_rank(op.tensor("self"), 1);
  const Tensor indices = with_rank(op.tensor("index"), 1);
  const int axis = op.axis("dim", x.rank());
  op.checks().require_index(op.tensor("index"), x.size(axis), Negative::Refused);
  Shape reach = indices.shape;
  reach[axis] = x.size(axis);
  return reshape(gather_elements(corner(x, reach), readable(indices, x.size(axis)), axis), op.shape());
}

}  // namespace

void add_indexing(Registry& registry) {
  registry.add({"embedding"}, embedding);
  registry.add({"index_select"}, index_select);
  registry.add({"index.Tensor"}, index);
  registry.add({"gather"}, gathered);
}

}  // namespace trtcore::convert
