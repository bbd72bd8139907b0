#include <algorithm>
#include <utility>

#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

// Puts `gap - 1` zeros between neighbours along an axis.
Tensor spread(const Tensor& x, int axis, std::int64_t gap) {
  if (gap == 1) return x;
  Shape rows{volume({x.shape.begin(), x.shape.begin() + axis + 1}), 1,
             volume({x.shape.begin() + axis + 1, x.shape.end()})};
  const Tensor flat = reshape(x, rows);
  rows[1] = gap;
  Shape shape = x.shape;
  shape[axis] = shape[axis] * gap;
  const Tensor padded = reshape(slice(flat, {0, 0, 0}, rows, {1, 1, 1}, "FILL", like(x, 0)), shape);
  return narrow(padded, axis, 0, shape[axis] - (gap - 1));
}

Tensor transposed(const Tensor& x, Tensor kernel, const Tensor& bias, net::Window window, const Ints& extra,
                  std::int64_t groups) {
  if (x.dtype == DType::BFloat16) {
    return transposed(widened(x), widened(kernel), bias.present() ? widened(bias) : bias, window, extra, groups);
  }
  for (std::size_t axis = 0; axis < extra.size(); ++axis) {
    // A stride over one element has no effect, and TensorRT-RTX 1.6.1 finds no kernel for it in 3-D.
    if (x.shape[axis + 2] == 1) window.stride[axis] = 1;
  }
  const bool strided = std::ranges::max(window.stride) > 1;
  Ints beyond;
  for (std::size_t axis = 0; axis < extra.size(); ++axis) {
    if (strided) kernel = spread(kernel, static_cast<int>(axis) + 2, std::exchange(window.dilation[axis], 1));
    // Output padding first takes back what the padding cropped. Past that, only the bias is left.
    beyond.push_back(std::max<std::int64_t>(0, extra[axis] - window.pad_after[axis]));
    window.pad_after[axis] -= extra[axis] - beyond.back();
  }
  if (std::ranges::max(beyond) == 0) return deconvolution(x, kernel, bias, window, groups);

  const Tensor inner = deconvolution(x, kernel, {}, window, groups);
  Shape shape = inner.shape;
  for (std::size_t axis = 0; axis < beyond.size(); ++axis) shape[axis + 2] = shape[axis + 2] + beyond[axis];
  const Tensor padded = slice(inner, Shape(x.rank(), 0), shape, Shape(x.rank(), 1), "FILL", like(x, 0));
  return bias.present() ? padded + along_axis(bias, 1, x.rank()) : padded;
}

Tensor convolve(Op& op) {
  Tensor x = op.tensor("input");
  Tensor kernel = op.operand("weight", op.dtype());
  const Tensor bias = op.operand("bias", op.dtype());
  require(x.rank() == kernel.rank(), "the input has no batch axis");
  const std::size_t axes = x.shape.size() - 2;
  net::Window window{op.integers("stride", axes), op.integers("padding", axes), op.integers("padding", axes),
                     op.integers("dilation", axes)};
  Ints extra = op.integers("output_padding", axes);
  if (axes == 1) {
    x = unsqueeze(x, 3);
    kernel = unsqueeze(kernel, 3);
    for (Ints* ones : {&window.stride, &window.dilation}) ones->push_back(1);
    for (Ints* zeros : {&window.pad_before, &window.pad_after, &extra}) zeros->push_back(0);
  }
  const std::int64_t groups = op.integer("groups");
  const Tensor result = op.flag("transposed") ? transposed(x, kernel, bias, window, extra, groups)
                                              : convolution(x, kernel, bias, window, groups);
  return axes == 1 ? squeeze(result, 3) : result;
}

}  // namespace

void add_convolutions(Registry& registry) { registry.add({"convolution"}, convolve); }

}  // namespace trtcore::convert
