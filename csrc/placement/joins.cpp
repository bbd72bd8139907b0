#include "placement/joins.h"

#include <ranges>

namespace trtcore::placement {
namespace {

bool is_in_rows(const Rewriter& rewriter, int id) {
  const View view = rewriter.view(id);
  return view.axes.size() == 4 && !rewriter.is_image(view.base) && !(view.axes[2].empty() && view.axes[3].empty()) &&
         std::ranges::count(view.axes[1], 1, &Run::stride) > 0;
}

// The image as (batch, height, width, channels). If its channels were shuffled, that takes one transposition.
int as_rows(Rewriter& rewriter, int id) {
  const View view = rewriter.view(id).permuted(channels_last());
  std::vector<Run> runs;
  std::ranges::copy(view.axes | std::views::join, std::back_inserter(runs));
  Order order = row_major(runs.size());
  std::ranges::sort(order, std::greater(), [&](int at) { return runs[at].stride; });
  View stored{view.base, view.offset, {}};
  for (const int at : order) stored.axes.push_back({runs[at]});
  if (view.strides() || rewriter.is_image(view.base) || !rewriter.is_whole(stored))
    return rewriter.permuted(id, channels_last());
  const int moved = rewriter.permuted(rewriter.reshaped(view.base, stored.shape()), inverse(order));
  return rewriter.reshaped(moved, view.shape());
}

}  // namespace

bool keep_in_rows_of_pixels(Rewriter& rewriter, const graph::Node& node) {
  const bool joins = node.op == "aten.cat";
  if (!joins && node.op != "aten.split_with_sizes" && node.op != "aten.slice.Tensor") return false;
  std::vector<int> parts = joins ? operands(node, "tensors") : std::vector{node.operand("self")};
  const auto is_image = [&](int id) { return rewriter.shape(id).size() == 4; };
  if ((integer(node, "dim") + 4) % 4 != 1 || !std::ranges::all_of(parts, is_image) ||
      std::ranges::none_of(parts, [&](int id) { return is_in_rows(rewriter, id); }))
    return false;
  for (int& part : parts) part = as_rows(rewriter, part);
  graph::Node moved = node;
  moved.set(joins ? "tensors" : "self", joins ? refs(parts) : ref(parts.front()));
  moved.set("dim", {Size(3)});
  for (int& id : moved.outputs)
    id = rewriter.add(rewriter.value(id).dtype, permuted(rewriter.shape(id), channels_last()));
  rewriter.keep(moved);
  for (std::size_t at = 0; at < node.outputs.size(); ++at)
    rewriter.define(node.outputs[at], rewriter.permuted(moved.outputs[at], inverse(channels_last())));
  return true;
}

}  // namespace trtcore::placement
