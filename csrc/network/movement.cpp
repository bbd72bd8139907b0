#include <algorithm>

#include "common/layout.h"
#include "network/rules.h"
#include "network/transposes.h"
#include "network/workarounds.h"

namespace trtcore::net {
namespace {

void require_indices(const Tensor& x, const Tensor& indices) {
  require(is_index(indices.dtype), "TensorRT does not take ", indices.dtype, " indices");
  require(!x.empty() || indices.empty(), "an empty tensor cannot be indexed");
}

}  // namespace

Tensor reshape(const Tensor& x, const Shape& shape) {
  if (x.shape == shape) return x;
  require(may_equal(volume(x.shape), volume(shape)), "a tensor of shape ", x.shape, " cannot become ", shape);
  Builder& builder = *x.builder;
  if (const Layer* layer = builder.producer(x); layer != nullptr && layer->kind == "reshape") {
    if (Tensor source = builder.tensor(layer->inputs.front()); source.shape == shape) return source;
  }
  if (const auto safe = workaround::transposed_lookup(x)) return reshape(*safe, shape);
  if (!known(shape)) return builder.add("reshape", {x, builder.sizes(shape)}, {}, {x.dtype, shape});
  if (const auto weights = builder.weights(x)) return builder.constant(*weights, values(shape));
  return builder.add("reshape", {x}, {{"shape", values(shape)}}, {x.dtype, shape});
}

Tensor with_stated_sizes(const Tensor& x) {
  if (!x.present() || known(x.shape)) return x;
  return x.builder->add("reshape", {x, x.builder->sizes(x.shape)}, {}, {x.dtype, x.shape});
}

Tensor permute(const Tensor& x, const Axes& order) {
  require(std::ranges::is_permutation(order, axis_range(0, x.rank())), "the axes are not a permutation");
  if (std::ranges::is_sorted(order)) return x;
  if (const auto earlier = as_permuted(x)) {
    Axes both;
    for (const int axis : order) both.push_back(earlier->order[axis]);
    return permute(earlier->source, both);
  }
  if (const auto normal = normalized_as_image(x, order)) return *normal;
  Shape shape;
  for (const int axis : order) shape.push_back(x.size(axis));
  const bool is_vector = std::ranges::count(shape, Size(1)) >= x.rank() - 1;
  if (is_vector && x.builder->weights(x)) return reshape(x, shape);
  return x.builder->add("permute", {x}, {{"order", to_ints(order)}}, {x.dtype, shape});
}

Tensor slice(const Tensor& x, const Shape& start, const Shape& size, const Shape& stride, const std::string& mode,
             const Tensor& fill) {
  const std::size_t rank = x.shape.size();
  require(start.size() == rank && size.size() == rank && stride.size() == rank, "a slice needs every axis");
  require_same_dtype("slice", x, fill);
  if (size == x.shape && start == Shape(rank, 0) && stride == Shape(rank, 1)) return x;
  Builder& builder = *x.builder;
  if (volume(size) == 0) return full(builder, size, x.dtype, 0);
  if (x.empty()) {
    require(fill.present(), "an empty tensor cannot be extended");
    return expand(fill, size);
  }
  // Each of the three is an attribute if it is known, and an input if not.
  std::vector<Tensor> inputs{x};
  Attributes attributes{{"mode", mode}};
  for (const auto& [name, sizes] : {std::pair{"start", start}, {"size", size}, {"stride", stride}}) {
    inputs.push_back(known(sizes) ? Tensor{} : builder.sizes(sizes));
    attributes[name] = known(sizes) ? values(sizes) : Ints(rank, 0);
  }
  inputs.push_back(fill);
  return builder.add("slice", inputs, attributes, {x.dtype, size});
}

Tensor concat(const std::vector<Tensor>& parts, int axis) {
  require(!parts.empty(), "there is nothing to concatenate");
  const Tensor& first = parts.front();
  require_axis(first, axis);
  Shape shape = first.shape;
  shape[axis] = 0;
  std::vector<Tensor> filled;
  for (const Tensor& part : parts) {
    require_same_dtype("concatenation", first, part);
    require(part.rank() == first.rank(), "shapes ", first.shape, " and ", part.shape, " do not concatenate");
    shape[axis] = shape[axis] + part.size(axis);
    if (part.size(axis) != 0) filled.push_back(part);
  }
  if (filled.size() <= 1) return filled.empty() ? first : filled.front();
  return first.builder->add("concat", filled, {{"axis", std::int64_t{axis}}}, {first.dtype, shape});
}

Tensor gather(const Tensor& x, const Tensor& indices, int axis) {
  require_axis(x, axis);
  require_indices(x, indices);
  Shape shape = x.shape;
  shape.insert(shape.erase(shape.begin() + axis), indices.shape.begin(), indices.shape.end());
  return x.builder->add("gather", {x, indices}, {{"axis", std::int64_t{axis}}}, {x.dtype, shape});
}

Tensor gather_elements(const Tensor& x, const Tensor& indices, int axis) {
  require_axis(x, axis);
  require_indices(x, indices);
  require(indices.rank() == x.rank(), "indices of shape ", indices.shape, " do not fit ", x.shape);
  for (int other = 0; other < x.rank(); ++other) {
    require(other == axis || may_equal(x.size(other), indices.size(other)), "indices of shape ", indices.shape,
            " do not fit ", x.shape);
  }
  return x.builder->add("gather_elements", {x, indices}, {{"axis", std::int64_t{axis}}}, {x.dtype, indices.shape});
}

Tensor scatter_elements(const Tensor& x, const Tensor& indices, const Tensor& updates, int axis) {
  require_axis(x, axis);
  require_indices(x, indices);
  require_same_dtype("scatter", x, updates);
  require(indices.rank() == x.rank() && std::ranges::equal(indices.shape, updates.shape, may_equal),
          "indices of shape ", indices.shape, " do not fit updates of shape ", updates.shape);
  if (updates.empty()) return x;
  return x.builder->add("scatter_elements", {x, indices, updates}, {{"axis", std::int64_t{axis}}}, {x.dtype, x.shape});
}

Tensor scatter_nd(const Tensor& x, const Tensor& indices, const Tensor& updates) {
  if (updates.empty()) return x;
  require_indices(x, indices);
  require_same_dtype("scatter", x, updates);
  require(indices.rank() >= 1 && indices.size(-1).value() <= x.rank(), "indices of shape ", indices.shape,
          " do not fit ", x.shape);
  Shape expected(indices.shape.begin(), indices.shape.end() - 1);
  expected.insert(expected.end(), x.shape.begin() + indices.size(-1).value(), x.shape.end());
  require(std::ranges::equal(expected, updates.shape, may_equal), "updates must have shape ", expected, ", not ",
          updates.shape);
  return x.builder->add("scatter_nd", {x, indices, updates}, {}, {x.dtype, x.shape});
}

Tensor from_channels_last(const Tensor& x) {
  require(fits_channels_last(x.dtype, x.shape), "TensorRT cannot take ", x.dtype, x.shape, " with channels last");
  return x.builder->add("from_channels_last", {x}, {}, {x.dtype, x.shape});
}

Tensor to_channels_last(const Tensor& x) {
  require(fits_channels_last(x.dtype, x.shape), "TensorRT cannot give ", x.dtype, x.shape, " with channels last");
  return x.builder->add("to_channels_last", {x.builder->claim_as_output(x)}, {}, {x.dtype, x.shape});
}

}  // namespace trtcore::net
