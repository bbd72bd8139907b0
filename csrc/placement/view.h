// Operators that only rearrange a tensor cost nothing in PyTorch, whose kernels read any strides. So placement follows
// each value back to the tensor whose memory holds it.
#pragma once

#include <optional>

#include "graph/graph.h"

namespace trtcore::placement {

using Order = std::vector<int>;

// `size` elements that lie `stride` apart.
struct Run {
  std::int64_t size;
  std::int64_t stride;
};

// Where the elements of a value lie in the memory of another, its base.
struct View {
  int base = graph::kNoValue;
  std::int64_t offset = 0;
  // The runs of each axis, outermost first. An axis that a reshape has merged may have several, and one of size 1 none.
  std::vector<std::vector<Run>> axes;

  // The view of a base itself, whose axes lie in memory in this order.
  static View whole(int base, const Ints& shape, const Order& order);

  Ints shape() const;
  // Nothing if some axis has no single stride.
  std::optional<Ints> strides() const;
  // Whether the elements follow one another in row-major order.
  bool is_dense() const;
  // Whether it begins at a multiple of 16 bytes, as the fastest kernels need.
  bool is_aligned() const { return offset % 8 == 0; }
  View permuted(const Order& order) const;
  std::optional<View> reshaped(const Ints& shape) const;
};

// The elements of a view of a constant, in row-major order.
Weights gathered(const Weights& base, const View& view);

// 0, 1, ..., rank - 1.
Order row_major(std::size_t rank);
Order inverse(const Order& order);
Ints permuted(const Ints& values, const Order& order);

// Whether the node gives its operand's elements in their order, perhaps in another shape.
bool is_reshape(const graph::Node& node);
// Whether the node computes nothing, and only picks or rearranges its operand's elements.
bool is_rearrangement(const graph::Node& node);
// The view of each result of such a node, given that of its operand. Empty if strides cannot describe them.
std::vector<View> views_after(const graph::Graph& graph, const graph::Node& node, const View& operand);

}  // namespace trtcore::placement
