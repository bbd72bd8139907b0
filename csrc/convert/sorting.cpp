// Sorting and top-k, for any length. Ties keep their order, and NaN is the largest value.
#include "convert/sorting.h"

#include <bit>

#include "convert/composed.h"
#include "convert/families.h"
#include "convert/indexing.h"

namespace trtcore::convert {
namespace {

// The most values that TensorRT's top-k returns.
constexpr std::int64_t kLongestRun = 3840;
constexpr std::int64_t kMostBlocks = 4096;

bool fits_top_k(const Tensor& x, const Size& count) { return x.builder->bounds(count).high <= kLongestRun; }

// The stages of a bitonic network. Each lists its pairs, with the block that takes the first half first.
std::vector<Axes> merge_stages(int blocks) {
  std::vector<Axes> stages;
  for (int width = 2; width <= blocks; width *= 2) {
    for (int gap = width / 2; gap > 0; gap /= 2) {
      Axes& pairs = stages.emplace_back();
      for (int block = 0; block < blocks; ++block) {
        const int partner = block ^ (gap == width / 2 ? width - 1 : gap);
        if (block < partner) pairs.insert(pairs.end(), {block, partner});
      }
    }
  }
  return stages;
}

// Sorts rows without NaN by a network of blocks, in which top-k merges two blocks at a time. The rows come back
// padded to whole blocks, and ties, also with the padding, are in no set order.
std::pair<Tensor, Tensor> sort_blocks(const Tensor& rows, bool descending) {
  net::Builder& builder = *rows.builder;
  const std::int64_t longest = builder.bounds(rows.size(1)).high;
  require(longest <= kMostBlocks * kLongestRun / 2, "it sorts more than ", kMostBlocks * kLongestRun / 2, " values");
  const int blocks = static_cast<int>(2 * std::bit_ceil<std::uint64_t>((longest + kLongestRun - 1) / kLongestRun));
  const Size length = ceil_div(rows.size(1), blocks);
  const Shape padded{rows.size(0), length * blocks};
  Tensor keys = slice(rows, {0, 0}, padded, {1, 1}, "FILL", neutral(descending ? "MAX" : "MIN", rows));
  Tensor places = expand(iota(builder, padded[1]), padded);
  Axes slots = net::axis_range(0, blocks);
  for (const Axes& pairs : merge_stages(blocks)) {
    Ints sources;
    for (const int block : pairs) sources.push_back(slots[block]);
    const Tensor order = builder.constant(Weights::of(DType::Int32, sources), {blocks});
    const auto paired = [&](const Tensor& x) {
      return reshape(gather(reshape(x, {padded[0], blocks, length}), order, 1), {padded[0] * (blocks / 2), length * 2});
    };
    const auto [merged, moves] = top_k(paired(keys), length * 2, 1, descending);
    keys = merged;
    places = gather_elements(paired(places), moves, 1);
    slots = inverse(pairs);
  }
  // The last stage pairs neighbours, so the blocks are in order.
  return {reshape(keys, padded), reshape(places, padded)};
}

// The stable order of long rows: numbers the runs of equal values, then sorts by run and position.
Tensor long_order(const Tensor& rows, bool descending) {
  const Tensor nan = is_nan(rows);
  const auto [keys, places] =
      sort_blocks(is_float(rows.dtype) ? select(nan, like(rows, kInfinity), rows) : rows, descending);
  const Tensor previous = slice(keys, {0, -1}, keys.shape, {1, 1}, "CLAMP");
  Tensor run = cumulative_sum(cast(!equal(keys, previous), DType::Int64), 1) * 2;
  if (is_float(rows.dtype)) {
    const Tensor was_nan = gather_elements(nan, held_within(places, rows.size(1)), 1);
    run = run + cast(descending ? !was_nan : was_nan, DType::Int64);
  }
  const Tensor width = rows.builder->size(keys.size(1));
  const Tensor is_real = places < rows.builder->size(rows.size(1));
  const Tensor ranks = sort_blocks(select(is_real, run, width * 4) * width + places, false).first;
  return ranks - ranks / width * width;
}

// Where the first `count` values of each row are, in sorted order.
Tensor first_places(const Tensor& rows, const Size& count, bool descending) {
  if (!fits_top_k(rows, count)) return narrow(long_order(rows, descending), 1, 0, count);
  if (!is_float(rows.dtype)) return top_k(rows, count, 1, descending).second;
  const Tensor nan = is_nan(rows);
  const Tensor x = widened(rows);
  if (is_half(rows.dtype)) {
    const Tensor finite = elementwise("MIN", x, like(x, std::numeric_limits<float>::max()));
    return top_k(select(nan, like(x, kInfinity), finite), count, 1, descending).second;
  }
  // float32 has no room above infinity, so a second top-k tells NaN and infinity apart.
  const auto [values, places] = top_k(select(nan, like(x, kInfinity), x), count, 1, descending);
  const Tensor grade = select(nan, like(x, 2), cast(equal(x, kInfinity), x.dtype));
  return select(equal(values, kInfinity), top_k(grade, count, 1, descending).second, places);
}

Results ordered(Op& op, bool descending) {
  op.ignore({"k", "sorted", "stable"});
  const Tensor x = with_rank(op.tensor("self"), 1);
  const int axis = op.axis("dim", x.rank());
  const int last = x.rank() - 1;
  const Tensor moved = transpose(numeric(x), axis, last);
  Shape shape = moved.shape;
  shape[last] = op.shape().empty() ? 1 : op.shape()[axis];
  const Tensor rows = flatten(moved, 0, last);
  const Tensor places = first_places(rows, shape[last], descending);
  const auto restored = [&](const Tensor& y) { return reshape(transpose(reshape(y, shape), axis, last), op.shape()); };
  return {restored(gather_elements(rows, places, 1)), restored(places)};
}

}  // namespace

std::pair<Tensor, Tensor> sort_rows(const Tensor& rows) {
  if (fits_top_k(rows, rows.size(1))) return top_k(rows, rows.size(1), 1, false);
  const auto [keys, places] = sort_blocks(rows, false);
  return {corner(keys, rows.shape), corner(places, rows.shape)};
}

void add_sorting(Registry& registry) {
  registry.add({"sort", "sort.stable"}, [](Op& op) { return ordered(op, op.flag("descending")); });
  registry.add({"topk"}, [](Op& op) { return ordered(op, op.flag("largest")); });
}

}  // namespace trtcore::convert
