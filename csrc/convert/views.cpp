// Operators that rearrange or copy elements without reading them.
#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

// The framework converts and broadcasts to the result's dtype and shape.
Tensor unchanged(Op& op) {
  op.ignore({"dtype", "layout", "device", "pin_memory", "non_blocking", "memory_format", "size", "implicit"});
  return op.tensor("self");
}

Tensor copy(Op& op) {
  op.ignore({"self", "non_blocking"});
  return op.tensor("src");
}

Tensor reshaped(Op& op) {
  op.ignore({"size", "shape", "dim"});
  return reshape(op.tensor("self"), op.shape());
}

Tensor permuted(Op& op) {
  const Tensor x = op.tensor("self");
  return permute(x, op.axes("dims", x.rank()));
}

Tensor sliced(Op& op) {
  op.ignore({"end"});
  const Tensor x = op.tensor("self");
  const int axis = op.axis("dim", x.rank());
  const Size start = op.has("start") ? slice_start(op.builder(), op.size("start"), x.size(axis)) : 0;
  return narrow(x, axis, start, op.shape()[axis], op.size("step"));
}

Tensor selected(Op& op) {
  const Tensor x = op.tensor("self");
  const int axis = op.axis("dim", x.rank());
  return squeeze(narrow(x, axis, from_front(op.builder(), op.size("index"), x.size(axis)), 1), axis);
}

Results split(Op& op) {
  op.ignore({"split_sizes"});
  const Tensor x = op.tensor("self");
  const int axis = op.axis("dim", x.rank());
  Results parts;
  Size start = 0;
  for (int part = 0; part < op.output_count(); ++part) {
    parts.push_back(narrow(x, axis, start, op.shape(part)[axis]));
    start = start + op.shape(part)[axis];
  }
  return parts;
}

Tensor concatenated(Op& op) {
  std::vector<Tensor> parts;
  for (const Tensor& part : op.tensors("tensors")) {
    // PyTorch lets a tensor of shape (0,) join tensors of any rank.
    if (!part.empty()) parts.push_back(cast(part, carrier(op.dtype())));
  }
  return concat(parts, op.axis("dim", static_cast<int>(op.shape().size())));
}

Tensor flipped(Op& op) {
  const Tensor x = op.tensor("self");
  const Axes axes = op.axes("dims", x.rank());
  if (x.rank() == 0) return op.tensor("self");
  Shape start(x.rank(), 0);
  Shape stride(x.rank(), 1);
  for (const int axis : axes) {
    start[axis] = x.size(axis) - 1;
    stride[axis] = -1;
  }
  return slice(x, start, x.shape, stride);
}

Tensor repeated(Op& op) {
  op.ignore({"repeats"});
  const std::size_t rank = op.shape().size();
  const Tensor x = with_rank(op.tensor("self"), static_cast<int>(rank));
  return slice(x, Shape(rank, 0), op.shape(), Shape(rank, 1), "WRAP");
}

}  // namespace

void add_views(Registry& registry) {
  registry.add({"alias", "clone", "detach", "_to_copy", "expand"}, unchanged);
  registry.add({"copy"}, copy);
  registry.add({"view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims"}, reshaped);
  registry.add({"permute"}, permuted);
  registry.add({"slice.Tensor"}, sliced);
  registry.add({"select.int"}, selected);
  registry.add({"split_with_sizes"}, split);
  registry.add({"cat"}, concatenated);
  registry.add({"flip"}, flipped);
  registry.add({"repeat"}, repeated);
}

}  // namespace trtcore::convert
