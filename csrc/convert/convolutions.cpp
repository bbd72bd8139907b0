#include <algorithm>
#include <tuple>
#include <utility>

#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

// Puts `gap - 1` zeros between neighbours along an axis.
Tensor spread(const Tensor& x, int axis, std::int64_t gap) {
  if (gap == 1) return x;
  const Shape rows{volume({x.shape.begin(), x.shape.begin() + axis + 1}), 1,
                   volume({x.shape.begin() + axis + 1, x.shape.end()})};
  const Tensor flat = reshape(x, rows);
  Shape shape = x.shape;
  shape[axis] = shape[axis] * gap;
  const Tensor padded = reshape(zero_padded(flat, 1, 0, gap), shape);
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

// Tensor cores take this many channels at each place of a window, however few an image has. So the forms below
// move places into channels. They add no place to a window, which would let a NaN spread further.
constexpr std::int64_t kChannelsAtOnce = 32;
constexpr std::int64_t kImageChannels = 4;

// Windows that tile the image become single places.
Tensor convolve_patches(const Tensor& x, const Tensor& kernel, const Tensor& bias) {
  const Size rows = floor_div(x.size(2), kernel.size(2));
  const Size columns = floor_div(x.size(3), kernel.size(3));
  const Size depth = x.size(1) * kernel.size(2) * kernel.size(3);
  const Tensor covered = narrow(narrow(x, 2, 0, rows * kernel.size(2)), 3, 0, columns * kernel.size(3));
  const Tensor tiles = reshape(covered, {x.size(0), x.size(1), rows, kernel.size(2), columns, kernel.size(3)});
  return convolution(reshape(permute(tiles, {0, 1, 3, 5, 2, 4}), {x.size(0), depth, rows, columns}),
                     reshape(kernel, {kernel.size(0), depth, 1, 1}), bias, {{1, 1}, {0, 0}, {0, 0}, {1, 1}}, 1);
}

// Each row of a window becomes a single place.
Tensor convolve_rows(const Tensor& x, const Weights& kernel, const Ints& shape, const Tensor& bias,
                     net::Window window) {
  net::Builder& builder = *x.builder;
  const auto [filters, channels, height, width] = std::tie(shape[0], shape[1], shape[2], shape[3]);
  std::vector<Scalar> moved(filters * kChannelsAtOnce * height, 0);
  for (std::int64_t index = 0; index < kernel.count(); ++index) {
    const std::int64_t plane = index / (height * width);
    const std::int64_t channel = (plane % channels * width) + (index % width);
    moved[((plane / channels * kChannelsAtOnce + channel) * height) + (index / width % height)] = kernel.at(index);
  }
  const std::int64_t padded = x.size(3).value() + window.pad_before[1] + window.pad_after[1];
  const std::int64_t columns = ((padded - (window.dilation[1] * (width - 1)) - 1) / window.stride[1]) + 1;
  Ints places;
  for (std::int64_t index = 0; index < width * columns; ++index) {
    places.push_back((index / columns * window.dilation[1]) + (index % columns * window.stride[1]));
  }
  const Tensor rows = gather(zero_padded(x, 3, window.pad_before[1], padded),
                             builder.constant(Weights::of(DType::Int32, places), {width, columns}), 3);
  const Tensor deep = reshape(permute(rows, {0, 1, 3, 2, 4}), {x.size(0), channels * width, x.size(2), columns});
  window.stride[1] = window.dilation[1] = 1;
  window.pad_before[1] = window.pad_after[1] = 0;
  return convolution(zero_padded(deep, 1, 0, kChannelsAtOnce),
                     builder.constant(Weights::of(x.dtype, moved), {filters, kChannelsAtOnce, height, 1}), bias, window,
                     1);
}

// For one pixel, as in squeeze and excitation, a product takes half the time of a convolution.
Tensor convolve_pixel(const Tensor& x, const Tensor& kernel, const Tensor& bias) {
  const Tensor rows = reshape(x, {x.size(0), x.size(1)});
  const Tensor product = matmul(rows, reshape(kernel, {kernel.size(0), kernel.size(1)}), true);
  Shape shape = x.shape;
  shape[1] = kernel.size(0);
  return reshape(bias.present() ? product + bias : product, shape);
}

Tensor ordinary(const Tensor& x, const Tensor& kernel, const Tensor& bias, const net::Window& window,
                std::int64_t groups) {
  const auto weights = x.builder->weights(kernel);
  const auto is_one_pixel = [](const Tensor& each) { return volume({each.shape.begin() + 2, each.shape.end()}) == 1; };
  if (is_one_pixel(x) && is_one_pixel(kernel) && groups == 1 && std::ranges::max(window.pad_before) == 0) {
    return convolve_pixel(x, kernel, bias);
  }
  const bool is_image =
      x.rank() == 4 && known({x.shape.begin() + 1, x.shape.end()}) && !x.empty() && x.size(1).value() <= kImageChannels;
  if (weights && is_image && is_half(x.dtype) && groups == 1) {
    const Ints shape = values(kernel.shape);
    const std::int64_t row = shape[1] * shape[3];
    const bool tiles =
        window.stride == Ints{shape[2], shape[3]} && window.pad_before == Ints{0, 0} && window.dilation == Ints{1, 1};
    if (tiles && row * shape[2] >= kChannelsAtOnce) return convolve_patches(x, kernel, bias);
    if (row > kChannelsAtOnce / 2 && row <= kChannelsAtOnce) return convolve_rows(x, *weights, shape, bias, window);
  }
  return convolution(x, kernel, bias, window, groups);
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
                                              : ordinary(x, kernel, bias, window, groups);
  return axes == 1 ? squeeze(result, 3) : result;
}

}  // namespace

void add_convolutions(Registry& registry) { registry.add({"convolution"}, convolve); }

}  // namespace trtcore::convert
