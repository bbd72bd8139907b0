// Operators that give a copy of a tensor with some elements replaced. Indices are held within their axis, so
// that one which is refused cannot write outside the tensor.
#include <algorithm>

#include "convert/composed.h"
#include "convert/families.h"
#include "convert/indexing.h"
#include "convert/segments.h"

namespace trtcore::convert {
namespace {

Tensor with_slice(const Tensor& x, const Tensor& part, int axis, const Size& start, const Size& step) {
  if (part.empty()) return x;
  const Size& count = part.size(axis);
  if (step == 1) {
    const Size end = start + count;
    return net::concat({narrow(x, axis, 0, start), part, narrow(x, axis, end, x.size(axis) - end)}, axis);
  }
  net::Builder& builder = *x.builder;
  const Tensor offsets = iota(builder, x.size(axis)) - builder.size(start);
  const Tensor sources = held_within(offsets / builder.size(step), count);
  const Tensor written = along_axis(equal(sources * builder.size(step), offsets), axis, x.rank());
  return select(written, gather(part, sources, axis), x);
}

Tensor slice_scatter(Op& op) {
  op.ignore({"end"});
  const Tensor x = op.tensor("self");
  const int axis = op.axis("dim", x.rank());
  const Size start = op.has("start") ? slice_start(op.builder(), op.size("start"), x.size(axis)) : 0;
  return with_slice(x, op.operand("src", op.dtype()), axis, start, op.size("step"));
}

Tensor select_scatter(Op& op) {
  const Tensor x = op.tensor("self");
  const int axis = op.axis("dim", x.rank());
  const Size start = from_front(op.builder(), op.size("index"), x.size(axis));
  return with_slice(x, unsqueeze(op.operand("src", op.dtype()), axis), axis, start, 1);
}

// For each element of a mask, in row-major order, the next of the `count` sources.
Tensor turns(const Tensor& mask, const Size& count) {
  return held_within(cumulative_sum(cast(flatten(mask, 0, mask.rank()), DType::Int32), 0) - 1, count);
}

Tensor count_of(const Tensor& mask) {
  return reduce("SUM", cast(mask, DType::Int64), net::axis_range(0, mask.rank()), false);
}

Tensor masked_scatter(Op& op) {
  Tensor x = expand(op.tensor("self"), op.shape());
  const Tensor mask = expand(op.operand("mask", DType::Bool), op.shape());
  const Tensor source = op.tensor("source");
  if (const Size supply = volume(source.shape); op.builder().bounds(supply - volume(x.shape)).low < 0) {
    op.checks().refuse_if(count_of(mask) > op.builder().size(supply),
                          "the mask picks more elements than the source has.");
  }
  if (source.empty()) return x;
  const Tensor values = flatten(source, 0, source.rank());
  return select(mask, reshape(gather(values, turns(mask, values.size(0)), 0), x.shape), x);
}

// x[..., mask] = values, where the mask starts at `axis`.
Tensor put_by_mask(Checks& checks, const Tensor& x, const Tensor& mask, int axis, Tensor values, bool accumulate) {
  const Tensor flat = flatten(x, axis, axis + mask.rank());
  values = with_rank(values, flat.rank());
  if (values.size(axis) != 1) {
    const Tensor supply = x.builder->size(values.size(axis));
    checks.refuse_if(!(equal(count_of(mask), supply) | equal(supply, 1)),
                     "the mask does not pick as many elements as there are values.");
  }
  if (values.empty()) return x;
  if (values.size(axis) != 1) values = gather(values, turns(mask, values.size(axis)), axis);
  if (accumulate) values = cast(numeric(flat) + numeric(values), x.dtype);
  return reshape(select(along_axis(mask, axis, flat.rank()), values, flat), x.shape);
}

// Writes `values`, shaped as x[indices] is, or combines them with x if there is a reduction.
Tensor put(const Tensor& x, const Addressed& addressed, const Tensor& values, const std::string& reduction,
           bool include_self = true) {
  const Axes order = leading(addressed.axes, x.rank());
  const Tensor moved = permute(x, order);
  const int count = static_cast<int>(addressed.axes.size());
  const int position = addressed.position();
  const Shape& picked = addressed.places.shape;
  Shape shape = sizes_of(moved, count, x.rank());
  const Size width = volume(shape);
  shape.insert(shape.begin() + position, picked.begin(), picked.end());
  if (volume(shape) == 0) return x;

  const Axes picked_axes = net::axis_range(position, position + addressed.places.rank());
  const Tensor spread = expand(values, shape);
  const Tensor updates = reshape(permute(spread, leading(picked_axes, spread.rank())), {volume(picked), width});
  const Tensor rows = reshape(moved, {volume(sizes_of(moved, 0, count)), width});
  const Tensor places = held_within(reshape(addressed.places, {volume(picked)}), rows.size(0));
  const Tensor result = reduction.empty() ? scatter_nd(rows, unsqueeze(places, 1), updates)
                                          : scatter_reduce(reduction, unsqueeze(rows, 0), unsqueeze(places, 0),
                                                           unsqueeze(updates, 0), include_self);
  return permute(reshape(result, moved.shape), inverse(order));
}

// Without the leading axes of size 1 that an assignment allows beyond `rank`.
Tensor trimmed(Tensor values, int rank) {
  while (values.rank() > rank) values = squeeze(values, 0);
  return values;
}

Tensor index_put(Op& op) {
  const Tensor x = op.tensor("self");
  const std::vector<Tensor> indices = op.tensors("indices");
  const Tensor values = op.operand("values", op.dtype());
  const bool accumulate = op.flag("accumulate");
  const auto first = std::ranges::find_if(indices, &Tensor::present);
  if (std::ranges::count_if(indices, &Tensor::present) == 1 && first->dtype == DType::Bool) {
    const int axis = static_cast<int>(first - indices.begin());
    return put_by_mask(op.checks(), x, *first, axis, trimmed(values, x.rank() - first->rank() + 1), accumulate);
  }
  const Addressed addressed = address(op.checks(), x, indices);
  const int rank = x.rank() - static_cast<int>(addressed.axes.size()) + addressed.places.rank();
  return put(x, addressed, trimmed(values, rank), accumulate ? "sum" : "");
}

// What the arguments index and dim address in x.
Addressed along_dim(Op& op, const Tensor& x) {
  const Tensor index = op.tensor("index");
  const int axis = op.axis("dim", x.rank());
  op.checks().require_index(index, x.size(axis), Negative::Refused);
  return {{axis}, with_rank(index, 1)};
}

Tensor index_copy(Op& op) {
  const Tensor x = with_rank(op.tensor("self"), 1);
  return reshape(put(x, along_dim(op, x), op.tensor("source"), ""), op.shape());
}

// index_add and index_reduce.
Tensor index_reduce(Op& op) {
  const Tensor x = with_rank(op.tensor("self"), 1);
  const Addressed addressed = along_dim(op, x);
  Tensor source = op.tensor("source");
  if (!op.has("alpha"))
    return reshape(put(x, addressed, source, op.string("reduce"), op.flag("include_self")), op.shape());
  source = widened(numeric(source));
  return reshape(put(x, addressed, source * op.operand("alpha", source.dtype), "sum"), op.shape());
}

// Scatters along the last axis.
Tensor scatter_rows(const std::string& reduction, const Tensor& x, const Tensor& indices, const Tensor& updates,
                    bool include_self) {
  const auto rows = [](const Tensor& y) { return flatten(y, 0, y.rank() - 1); };
  const Tensor result =
      scatter_reduce(reduction, unsqueeze(rows(x), 2), rows(indices), unsqueeze(rows(updates), 2), include_self);
  return reshape(result, x.shape);
}

// Puts `part` at the start of x.
Tensor with_corner(const Tensor& x, Tensor part) {
  for (int axis = 0; axis < x.rank(); ++axis) {
    Shape reach = part.shape;
    reach[axis] = x.size(axis);
    part = with_slice(corner(x, reach), part, axis, 0, 1);
  }
  return part;
}

Converter scatter(const std::string& fixed_reduction) {
  return [=](Op& op) {
    const std::string reduction = op.has("reduce") ? op.string("reduce") : fixed_reduction;
    const bool include_self = !op.has("include_self") || op.flag("include_self");
    const Tensor x = with_rank(op.tensor("self"), 1);
    const int axis = op.axis("dim", x.rank());
    const Tensor given = with_rank(op.tensor("index"), 1);
    const Tensor source = op.operand(op.has("src") ? "src" : "value", op.dtype());
    if (given.empty()) return op.tensor("self");

    op.checks().require_index(op.tensor("index"), x.size(axis), Negative::Refused);
    const Tensor indices = held_within(given, x.size(axis));
    const Tensor updates = source.rank() == 0 ? expand(source, indices.shape) : corner(source, indices.shape);
    // The indices may be shorter than x along the other axes too.
    Shape reach = indices.shape;
    reach[axis] = x.size(axis);
    const auto swapped = [&](const Tensor& y) { return transpose(y, axis, x.rank() - 1); };
    const Tensor part = reduction.empty() ? scatter_elements(corner(x, reach), indices, updates, axis)
                                          : swapped(scatter_rows(reduction, swapped(corner(x, reach)), swapped(indices),
                                                                 swapped(updates), include_self));
    return reshape(with_corner(x, cast(part, x.dtype)), op.shape());
  };
}

}  // namespace

void add_scatters(Registry& registry) {
  registry.add({"slice_scatter"}, slice_scatter);
  registry.add({"select_scatter"}, select_scatter);
  registry.add({"masked_scatter"}, masked_scatter);
  registry.add({"index_put"}, index_put);
  registry.add({"index_copy"}, index_copy);
  registry.add({"index_add", "index_reduce"}, index_reduce);
  registry.add({"scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two"},
               scatter(""));
  registry.add({"scatter_add"}, scatter("sum"));
}

}  // namespace trtcore::convert
