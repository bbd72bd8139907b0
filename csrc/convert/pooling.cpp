#include <algorithm>

#include "convert/composed.h"
#include "convert/families.h"
#include "convert/windows.h"

namespace trtcore::convert {
namespace {

// A window of one size that slides over the last axes of a tensor.
struct Sliding {
  Ints size;
  net::Window window;
};

// The windows along each of the last axes of a tensor.
using Grid = std::vector<Windows>;

Sliding read_sliding(Op& op, const Tensor& x, int axes) {
  const Ints size = op.integers("kernel_size", axes);
  const Ints padding = op.integers("padding", axes);
  net::Window window{op.sizes("stride").empty() ? size : op.integers("stride", axes), padding, padding,
                     op.has("dilation") ? op.integers("dilation", axes) : Ints(axes, 1)};
  if (!op.flag("ceil_mode")) return {size, window};
  for (int axis = 0; axis < axes; ++axis) {
    // Rounding up is more padding, short of a window that would start in it.
    const std::int64_t span = window.dilation[axis] * (size[axis] - 1) + 1;
    const Size last_start = (op.shape()[x.rank() - axes + axis] - 1) * window.stride[axis] - padding[axis];
    const Size overhang = last_start + span - x.size(axis - axes);
    window.pad_after[axis] = overhang.known() ? std::max(padding[axis], overhang.value())
                                              : std::min(padding[axis] + window.stride[axis], span) - 1;
  }
  return {size, window};
}

bool fits_layer(const Tensor& x, const Sliding& sliding) {
  return is_float(x.dtype) && std::ranges::max(sliding.window.dilation) == 1 &&
         volume(to_shape(sliding.size)).value() < net::kLargestPoolingWindow;
}

// TensorRT's pooling, for one spatial axis and without a batch axis too.
Tensor pool(const std::string& type, const Tensor& x, Sliding sliding, bool exclude_padding) {
  const int axes = static_cast<int>(sliding.size.size());
  if (x.rank() < axes + 2) return squeeze(pool(type, unsqueeze(x, 0), sliding, exclude_padding), 0);
  net::Window& window = sliding.window;
  if (axes > 1) return pooling(type, x, sliding.size, window, exclude_padding);
  // TensorRT-RTX 1.6.1 fails to build some networks that drop a last axis of size 1 from an average and return it.
  // So the new axis comes first, and a single window is a reduction.
  const bool unpadded = window.pad_before[0] == 0 && window.pad_after[0] == 0;
  if (type == "AVERAGE" && unpadded && x.builder->bounds(x.size(2)).high < sliding.size[0] + window.stride[0]) {
    return reduce("AVG", narrow(x, 2, 0, sliding.size[0]), {2}, true);
  }
  for (Ints* ones : {&sliding.size, &window.stride, &window.dilation}) ones->insert(ones->begin(), 1);
  for (Ints* zeros : {&window.pad_before, &window.pad_after}) zeros->insert(zeros->begin(), 0);
  return squeeze(pool(type, unsqueeze(x, 2), sliding, exclude_padding), 2);
}

// The maximum drops a NaN and the average keeps it. With nothing below zero, inf - inf cannot make another.
Tensor pool_maximum(const Tensor& x, const Sliding& sliding) {
  const net::Layer* producer = x.builder->producer(x);
  const bool rectified = producer != nullptr && producer->kind == "activation" &&
                         std::get<std::string>(producer->attributes.at("function")) == "RELU";
  const Tensor average = pool("AVERAGE", rectified ? x : activation("RELU", x), sliding, false);
  return select(is_nan(average), average, pool("MAX", x, sliding, false));
}

// `with_padding` moves the windows by the padding, so that it lies inside them; that serves only to count.
Grid sliding_grid(const Tensor& x, const Shape& result, const Sliding& sliding, bool with_padding = false) {
  const net::Window& window = sliding.window;
  Grid grid;
  for (std::size_t each = 0; each < sliding.size.size(); ++each) {
    const std::size_t axis = result.size() - sliding.size.size() + each;
    const std::int64_t padding = window.pad_before[each];
    const Tensor starts = column(*x.builder, result[axis]) * window.stride[each] - (with_padding ? 0 : padding);
    const Tensor end = x.builder->size(x.shape[axis] + (with_padding ? 2 * padding : 0));
    grid.push_back(windows_from(starts, end, sliding.size[each], window.dilation[each]));
  }
  return grid;
}

Grid adaptive_grid(const Tensor& x, const Shape& result, int axes) {
  Grid grid;
  for (const int axis : net::axis_range(x.rank() - axes, x.rank())) {
    const Tensor length = x.builder->size(x.shape[axis]);
    const Tensor count = x.builder->size(result[axis]);
    const Tensor scaled = column(*x.builder, result[axis]) * length;
    const Size longest = ceil_div(x.shape[axis], result[axis]) + (mod(x.shape[axis], result[axis]) == 0 ? 0 : 1);
    grid.push_back(windows_from(scaled / count, (scaled + length + count - 1) / count, longest));
  }
  return grid;
}

// Adaptive pooling is ordinary pooling where the windows tile the input.
std::optional<Sliding> tiling(const Tensor& x, const Shape& result, int axes) {
  Ints size;
  for (const int axis : net::axis_range(x.rank() - axes, x.rank())) {
    const Size quotient = floor_div(x.shape[axis], result[axis]);
    if (!quotient.known() || quotient * result[axis] != x.shape[axis]) return std::nullopt;
    size.push_back(quotient.value());
  }
  Sliding sliding{size, {size, Ints(axes, 0), Ints(axes, 0), Ints(axes, 1)}};
  return fits_layer(x, sliding) ? std::optional(sliding) : std::nullopt;
}

// The number of elements in each window.
Tensor counts(const Grid& grid, DType dtype) {
  Tensor product;
  for (const Windows& windows : grid) {
    const Tensor count = reduce("SUM", cast(windows.inside, dtype), {1}, false);
    product = product.present() ? unsqueeze(product, product.rank()) * count : count;
  }
  return product;
}

Tensor sums(Tensor x, const Grid& grid) {
  int axis = x.rank() - static_cast<int>(grid.size());
  for (const Windows& windows : grid) {
    x = reduce("SUM", unfold(x, axis, windows, 0), {axis + 1}, false);
    ++axis;
  }
  return x;
}

// The maxima, and their places in the flattened spatial axes: the first of equal values, but the last NaN.
Results maxima(const Tensor& input, const Grid& grid) {
  constexpr std::int64_t kNowhere = std::numeric_limits<std::int32_t>::max();
  Tensor x = numeric(input);
  const Scalar lowest = is_float(x.dtype)         ? Scalar(-kInfinity)
                        : x.dtype == DType::Int64 ? Scalar(std::numeric_limits<std::int64_t>::min())
                                                  : Scalar(std::numeric_limits<std::int32_t>::min());
  const int first = x.rank() - static_cast<int>(grid.size());
  const Shape spatial(x.shape.begin() + first, x.shape.end());
  Tensor index = expand(reshape(iota(*x.builder, volume(spatial)), spatial), x.shape);
  for (int axis = first; axis < x.rank(); ++axis) {
    const Tensor values = unfold(x, axis, grid[axis - first], lowest);
    const Tensor places = unfold(index, axis, grid[axis - first], kNowhere);
    x = extreme_along("MAX", values, {axis + 1}, false);
    const Tensor ties = select(equal(values, unsqueeze(x, axis + 1)), places, like(places, kNowhere));
    const Tensor nans = select(is_nan(values), places, like(places, -1));
    index = select(is_nan(x), reduce("MAX", nans, {axis + 1}, false), reduce("MIN", ties, {axis + 1}, false));
  }
  return {x, index};
}

Results max_pool(Op& op, int axes) {
  const Tensor x = op.tensor("self");
  const Sliding sliding = read_sliding(op, x, axes);
  if (!op.wants(1) && fits_layer(x, sliding)) return pool_maximum(x, sliding);
  return maxima(x, sliding_grid(x, op.shape(), sliding));
}

Results average_pool(Op& op, int axes) {
  const Tensor x = op.tensor("self");
  const Sliding sliding = read_sliding(op, x, axes);
  const net::Window& window = sliding.window;
  const bool counts_padding = op.flag("count_include_pad") && std::ranges::max(window.pad_before) > 0;
  const bool overridden = op.has("divisor_override");
  // The layer counts all padding or none, and PyTorch never counts what rounding up adds.
  if (fits_layer(x, sliding) && !overridden && (!counts_padding || window.pad_before == window.pad_after)) {
    return pool("AVERAGE", x, sliding, !counts_padding);
  }
  const Tensor wide = widened(x);
  const Tensor total = fits_layer(x, sliding)
                           ? pool("AVERAGE", wide, sliding, false) * volume(to_shape(sliding.size)).value()
                           : sums(wide, sliding_grid(x, op.shape(), sliding));
  if (overridden) return total / op.integer("divisor_override");
  return total / counts(sliding_grid(x, op.shape(), sliding, counts_padding), wide.dtype);
}

// The spatial axes that shrink to one element, if all others keep their length.
std::optional<Axes> collapsed_axes(const Tensor& x, const Shape& result, int axes) {
  Axes collapsed;
  for (const int axis : net::axis_range(x.rank() - axes, x.rank())) {
    if (result[axis] == x.shape[axis]) continue;
    if (result[axis] != 1) return std::nullopt;
    collapsed.push_back(axis);
  }
  return collapsed;
}

Results adaptive_max_pool(Op& op, int axes) {
  const Tensor x = op.tensor("self");
  op.ignore({"output_size"});
  if (!op.wants(1)) {
    if (const auto whole = collapsed_axes(x, op.shape(), axes)) return extreme_along("MAX", x, *whole, true);
    if (const auto sliding = tiling(x, op.shape(), axes)) return pool_maximum(x, *sliding);
  }
  return maxima(x, adaptive_grid(x, op.shape(), axes));
}

Results adaptive_average_pool(Op& op, int axes) {
  const Tensor x = op.tensor("self");
  op.ignore({"output_size"});
  if (const auto whole = collapsed_axes(x, op.shape(), axes)) return reduce("AVG", x, *whole, true);
  if (const auto sliding = tiling(x, op.shape(), axes)) return pool("AVERAGE", x, *sliding, true);
  const Grid grid = adaptive_grid(x, op.shape(), axes);
  return sums(widened(x), grid) / counts(grid, math_dtype(x.dtype));
}

}  // namespace

void add_pooling(Registry& registry) {
  for (const int axes : {1, 2, 3}) {
    const std::string pool = text("_pool", axes, "d");
    registry.add({"max" + pool, "max" + pool + "_with_indices"}, [axes](Op& op) { return max_pool(op, axes); });
    registry.add({"avg" + pool}, [axes](Op& op) { return average_pool(op, axes); });
    registry.add({"adaptive_max" + pool}, [axes](Op& op) { return adaptive_max_pool(op, axes); });
    const auto adaptive_average = [axes](Op& op) { return adaptive_average_pool(op, axes); };
    registry.add({"adaptive_avg" + pool}, adaptive_average);
    if (axes > 1) registry.add({"_adaptive_avg" + pool}, adaptive_average);
  }
}

}  // namespace trtcore::convert
