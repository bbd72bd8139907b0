#include "placement/view.h"

#include <algorithm>
#include <numeric>
#include <ranges>
#include <set>

#include "graph/passes.h"
#include "placement/arguments.h"

namespace trtcore::placement {
namespace {

using Runs = std::vector<Run>;

std::int64_t length(const Runs& runs) {
  std::int64_t product = 1;
  for (const Run& run : runs) product *= run.size;
  return product;
}

Runs single(std::int64_t size, std::int64_t stride) { return size == 1 ? Runs{} : Runs{{size, stride}}; }

// The runs of all axes in turn, with those joined that continue one another.
Runs flattened(const View& view) {
  Runs runs;
  for (const Run& run : view.axes | std::views::join) {
    if (!runs.empty() && runs.back().stride == run.size * run.stride) {
      runs.back() = {runs.back().size * run.size, run.stride};
    } else {
      runs.push_back(run);
    }
  }
  return runs;
}

std::optional<View> narrowed(View view, int axis, std::int64_t start, std::int64_t size, std::int64_t step = 1) {
  Runs& runs = view.axes[axis];
  if (size == length(runs)) return view;
  if (runs.size() != 1) return std::nullopt;
  view.offset += start * runs.front().stride;
  runs = single(size, step * runs.front().stride);
  return view;
}

View expanded(View view, const Ints& shape) {
  view.axes.insert(view.axes.begin(), shape.size() - view.axes.size(), Runs{});
  for (std::size_t axis = 0; axis < shape.size(); ++axis) {
    if (view.axes[axis].empty()) view.axes[axis] = single(shape[axis], 0);
  }
  return view;
}

// The view of the node's result number `index`, which has this shape.
std::optional<View> view_after(const graph::Graph& graph, const graph::Node& node, const View& x, int index) {
  const Ints shape = values(graph.values[node.outputs[index]].shape);
  if (is_reshape(node)) return x.reshaped(shape);
  if (node.op == "aten.expand") return expanded(x, shape);
  const auto from_front = [](std::int64_t place, std::int64_t size) { return place < 0 ? place + size : place; };
  const auto axis_of = [&](std::int64_t axis) { return static_cast<int>(from_front(axis, std::ssize(x.axes))); };
  if (node.op == "aten.permute") {
    Order order;
    for (const std::int64_t axis : integers(node, "dims")) order.push_back(axis_of(axis));
    return x.permuted(order);
  }
  if (node.op == graph::kSplitHeads) {
    const std::int64_t width = shape[1] * shape[3];
    const auto third = narrowed(x, 2, index * width, width);
    const auto heads = third ? third->reshaped({shape[0], shape[2], shape[1], shape[3]}) : std::nullopt;
    return heads ? std::optional(heads->permuted({0, 2, 1, 3})) : std::nullopt;
  }
  const int axis = axis_of(integer(node, "dim"));
  const std::int64_t size = length(x.axes[axis]);
  if (node.op == "aten.select.int") {
    const auto one = narrowed(x, axis, from_front(integer(node, "index"), size), 1);
    return one ? one->reshaped(shape) : std::nullopt;
  }
  if (node.op == "aten.slice.Tensor") {
    const std::int64_t start = std::clamp<std::int64_t>(from_front(integer(node, "start"), size), 0, size);
    return narrowed(x, axis, start, shape[axis], integer(node, "step"));
  }
  const Ints sizes = integers(node, "split_sizes");
  return narrowed(x, axis, std::accumulate(sizes.begin(), sizes.begin() + index, std::int64_t{0}), shape[axis]);
}

}  // namespace

View View::whole(int base, const Ints& shape, const Order& order) {
  View view{base, 0, std::vector<Runs>(shape.size())};
  std::int64_t stride = 1;
  for (const int axis : std::views::reverse(order)) {
    view.axes[axis] = single(shape[axis], stride);
    stride *= shape[axis];
  }
  return view;
}

Ints View::shape() const {
  Ints sizes(axes.size());
  std::ranges::transform(axes, sizes.begin(), length);
  return sizes;
}

std::optional<Ints> View::strides() const {
  Ints found(axes.size());
  // An axis of size 1 gets the stride that it would have in a dense tensor, which some kernels look for.
  std::int64_t dense = 1;
  for (std::size_t axis = axes.size(); axis-- > 0;) {
    if (axes[axis].size() > 1) return std::nullopt;
    found[axis] = axes[axis].empty() ? dense : axes[axis].front().stride;
    dense = std::max(dense, found[axis] * length(axes[axis]));
  }
  return found;
}

bool View::is_dense() const {
  const Runs runs = flattened(*this);
  return runs.empty() || (runs.size() == 1 && runs.front().stride == 1);
}

View View::permuted(const Order& order) const {
  View view{base, offset, {}};
  for (const int axis : order) view.axes.push_back(axes[axis]);
  return view;
}

std::optional<View> View::reshaped(const Ints& shape) const {
  Runs runs = flattened(*this);
  auto next = runs.begin();
  View view{base, offset, {}};
  for (std::int64_t missing : shape) {
    Runs& axis = view.axes.emplace_back();
    while (missing > 1) {
      const std::int64_t taken = std::min(missing, next->size);
      if (missing % taken != 0 || next->size % taken != 0) return std::nullopt;
      next->size /= taken;
      missing /= taken;
      axis.push_back({taken, next->stride * next->size});
      if (next->size == 1) ++next;
    }
  }
  return view;
}

Weights gathered(const Weights& base, const View& view) {
  const Runs runs = flattened(view);
  const std::size_t width = item_size(base.dtype());
  const auto bytes = std::make_shared<std::vector<std::byte>>(length(runs) * width);
  std::byte* next = bytes->data();
  const auto visit = [&](const auto& self, std::size_t level, std::int64_t place) -> void {
    if (level == runs.size()) {
      next = std::copy_n(static_cast<const std::byte*>(base.data()) + (place * width), width, next);
      return;
    }
    for (std::int64_t at = 0; at < runs[level].size; ++at) self(self, level + 1, place + (at * runs[level].stride));
  };
  visit(visit, 0, view.offset);
  return {base.dtype(), length(runs), {bytes, bytes->data()}};
}

Order row_major(std::size_t rank) {
  Order order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

Order inverse(const Order& order) {
  Order undone = row_major(order.size());
  std::ranges::sort(undone, {}, [&](int axis) { return order[axis]; });
  return undone;
}

Ints permuted(const Ints& values, const Order& order) {
  Ints moved;
  for (const int axis : order) moved.push_back(values[axis]);
  return moved;
}

bool is_reshape(const graph::Node& node) {
  static const std::set<std::string_view> operators{"aten.alias",   "aten.clone",        "aten.detach",
                                                    "aten.view",    "aten._unsafe_view", "aten.unsqueeze",
                                                    "aten.squeeze", "aten.squeeze.dim",  "aten.squeeze.dims"};
  return operators.contains(node.op);
}

bool is_rearrangement(const graph::Node& node) {
  static const std::set<std::string_view> operators{"aten.permute",      "aten.expand",           "aten.select.int",
                                                    "aten.slice.Tensor", "aten.split_with_sizes", graph::kSplitHeads};
  return is_reshape(node) || operators.contains(node.op);
}

std::vector<View> views_after(const graph::Graph& graph, const graph::Node& node, const View& operand) {
  const auto is_empty = [&](int id) { return volume(graph.values[id].shape) == 0; };
  if (!is_rearrangement(node) || node.inputs().size() != 1 || std::ranges::any_of(node.outputs, is_empty)) return {};
  std::vector<View> views;
  for (int index = 0; index < std::ssize(node.outputs); ++index) {
    const auto view = view_after(graph, node, operand, index);
    if (!view) return {};
    views.push_back(*view);
  }
  return views;
}

}  // namespace trtcore::placement
