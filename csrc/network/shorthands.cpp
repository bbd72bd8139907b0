#include <algorithm>
#include <numeric>

#include "network/rules.h"

namespace trtcore::net {

Shape broadcast(const Shape& a, const Shape& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Shape shape = a;
  const std::size_t lead = a.size() - b.size();
  for (std::size_t axis = 0; axis < b.size(); ++axis) {
    Size& size = shape[lead + axis];
    if (b[axis] == 1) continue;
    require(size == 1 || may_equal(size, b[axis]), "shapes ", a, " and ", b, " do not broadcast");
    if (size == 1 || b[axis].known()) size = b[axis];
  }
  return shape;
}

Tensor like(const Tensor& x, Scalar value) { return x.builder->scalar(x.dtype, value); }

Tensor full(Builder& builder, const Shape& shape, DType dtype, Scalar value) {
  if (volume(shape) != 0) return expand(builder.scalar(dtype, value), shape);
  Ints fixed;
  for (const Size& size : shape) fixed.push_back(size.known() ? size.value() : 1);
  return reshape(builder.constant(Weights::of(dtype, Ints{}), fixed), shape);
}

Tensor with_rank(const Tensor& x, int rank) {
  Shape shape = x.shape;
  shape.insert(shape.begin(), std::max(0, rank - x.rank()), 1);
  return reshape(x, shape);
}

Tensor unsqueeze(const Tensor& x, int axis) {
  Shape shape = x.shape;
  shape.insert(shape.begin() + axis, 1);
  return reshape(x, shape);
}

Tensor squeeze(const Tensor& x, int axis) {
  require_axis(x, axis);
  Shape shape = x.shape;
  shape.erase(shape.begin() + axis);
  return reshape(x, shape);
}

Tensor transpose(const Tensor& x, int first, int second) {
  if (first == second) return x;
  Axes order = axis_range(0, x.rank());
  std::swap(order.at(first), order.at(second));
  return permute(x, order);
}

Tensor expand(const Tensor& x, const Shape& shape) {
  const Tensor source = with_rank(x, static_cast<int>(shape.size()));
  require(std::ranges::equal(broadcast(source.shape, shape), shape, may_equal), "a tensor of shape ", x.shape,
          " does not expand to ", shape);
  Shape size = source.shape;
  Shape stride(shape.size(), 1);
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (size[axis] != 1 || shape[axis] == 1) continue;
    size[axis] = shape[axis];
    stride[axis] = 0;
  }
  Tensor result = slice(source, Shape(shape.size(), 0), size, stride);
  result.shape = shape;
  return result;
}

Tensor narrow(const Tensor& x, int axis, const Size& start, const Size& length, const Size& step) {
  require_axis(x, axis);
  Shape starts(x.rank(), 0);
  Shape sizes = x.shape;
  Shape steps(x.rank(), 1);
  starts[axis] = start;
  sizes[axis] = length;
  steps[axis] = length == 1 ? 1 : step;
  return slice(x, starts, sizes, steps);
}

Tensor zero_padded(const Tensor& x, int axis, const Size& before, const Size& length) {
  require_axis(x, axis);
  Shape starts(x.rank(), 0);
  Shape sizes = x.shape;
  starts[axis] = -before;
  sizes[axis] = length;
  return slice(x, starts, sizes, Shape(x.rank(), 1), "FILL", like(x, 0));
}

Axes axis_range(int first, int last) {
  Axes axes(std::max(0, last - first));
  std::iota(axes.begin(), axes.end(), first);
  return axes;
}

Tensor operator+(const Tensor& a, const Tensor& b) { return elementwise("SUM", a, b); }
Tensor operator-(const Tensor& a, const Tensor& b) { return elementwise("SUB", a, b); }
Tensor operator*(const Tensor& a, const Tensor& b) { return elementwise("PROD", a, b); }
Tensor operator/(const Tensor& a, const Tensor& b) { return elementwise("DIV", a, b); }
Tensor operator<(const Tensor& a, const Tensor& b) { return elementwise("LESS", a, b); }
Tensor operator>(const Tensor& a, const Tensor& b) { return elementwise("GREATER", a, b); }
Tensor operator&(const Tensor& a, const Tensor& b) { return elementwise("AND", a, b); }
Tensor operator|(const Tensor& a, const Tensor& b) { return elementwise("OR", a, b); }
Tensor operator+(const Tensor& a, Scalar b) { return a + like(a, b); }
Tensor operator-(const Tensor& a, Scalar b) { return a - like(a, b); }
Tensor operator*(const Tensor& a, Scalar b) { return b.real() == 1 ? a : a * like(a, b); }
Tensor operator/(const Tensor& a, Scalar b) { return b.real() == 1 ? a : a / like(a, b); }
Tensor operator<(const Tensor& a, Scalar b) { return a < like(a, b); }
Tensor operator>(const Tensor& a, Scalar b) { return a > like(a, b); }
Tensor operator-(const Tensor& x) { return unary("NEG", x); }
Tensor operator!(const Tensor& x) { return unary("NOT", x); }
Tensor equal(const Tensor& a, const Tensor& b) { return elementwise("EQUAL", a, b); }
Tensor equal(const Tensor& a, Scalar b) { return equal(a, like(a, b)); }

}  // namespace trtcore::net
