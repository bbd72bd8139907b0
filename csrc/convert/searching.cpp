// Operators that look values up in a sorted sequence.
#include "convert/composed.h"
#include "convert/families.h"
#include "convert/indexing.h"
#include "convert/segments.h"

namespace trtcore::convert {
namespace {

// Bisects each row of `sorted` for each value in the same row of `values`.
Tensor bisect(const Tensor& sorted, const Tensor& values, bool right) {
  net::Builder& builder = *sorted.builder;
  Tensor low = full(builder, values.shape, DType::Int64, 0);
  Tensor high = expand(builder.size(sorted.size(1)), values.shape);
  for (std::int64_t span = builder.bounds(sorted.size(1)).high; span > 0; span /= 2) {
    const Tensor middle = (low + high) / 2;
    const Tensor probe = gather_elements(sorted, held_within(middle, sorted.size(1)), 1);
    const Tensor past = right ? probe > values : (probe > values) | equal(probe, values);
    low = select(past | equal(low, high), low, middle + 1);
    high = select(past, middle, high);
  }
  return low;
}

Tensor as_row(const Tensor& x) { return reshape(x, {1, volume(x.shape)}); }

Converter search(const std::string& sequence) {
  return [=](Op& op) {
    op.ignore({"out_int32"});
    const DType dtype = op.promoted({sequence, "self"});
    Tensor sorted = numeric(op.operand(sequence, dtype));
    const int last = sorted.rank() - 1;
    if (const Tensor sorter = op.tensor("sorter"); sorter.present()) {
      op.checks().require_index(sorter, sorted.size(last), Negative::Refused);
      sorted = gather_elements(sorted, readable(sorter, sorted.size(last)), last);
    }
    const Tensor values = numeric(op.operand("self", dtype));
    const bool right_side = op.has("side") && op.string("side") == "right";
    const bool right = op.flag("right") || right_side;
    return reshape(bisect(flatten(sorted, 0, last), last == 0 ? as_row(values) : flatten(values, 0, last), right),
                   op.shape());
  };
}

// Each index as often as `repeats` says. This converts where output_size gives the length.
Tensor repeat_interleave(Op& op) {
  op.ignore({"output_size"});
  const Tensor repeats = cast(op.tensor("repeats"), DType::Int64);
  op.checks().refuse_if(repeats < 0, "a count of repeats is negative.");
  op.checks().refuse_if(!equal(reduce("SUM", repeats, {0}, false), op.builder().size(op.shape()[0])),
                        "the counts of repeats do not add up to output_size.");
  const Tensor ends = cumulative_sum(repeats, 0);
  return reshape(bisect(as_row(ends), as_row(iota(op.builder(), op.shape()[0])), true), op.shape());
}

void require_offsets(Checks& checks, const Tensor& offsets, const Size& count) {
  const Tensor before = delayed(offsets, 0, 1, like(offsets, 0));
  const Tensor is_first = equal(iota(*offsets.builder, offsets.size(0)), 0);
  checks.refuse_if((offsets < before) | (offsets > offsets.builder->size(count)) | (is_first & (offsets > 0)),
                   "the offsets must start at 0, never fall, and not pass the number of indices.");
}

// The other results serve the backward pass.
Tensor embedding_bag(Op& op) {
  op.ignore({"scale_grad_by_freq", "sparse", "include_last_offset"});
  const Tensor indices = op.tensor("indices");
  const Size& bags = op.shape()[0];
  const Tensor table = op.tensor("weight");
  const Tensor offsets = op.operand("offsets", DType::Int64);
  op.checks().require_index(indices, table.size(0), Negative::Refused);
  require_offsets(op.checks(), offsets, indices.size(0));
  Tensor rows = widened(gather(table, readable(indices, table.size(0)), 0));
  if (op.has("per_sample_weights")) rows = rows * unsqueeze(op.operand("per_sample_weights", rows.dtype), 1);
  const Tensor steps = as_row(iota(op.builder(), indices.size(0)));
  const Tensor bag = bisect(as_row(offsets), steps, true) - 1;
  // Padding goes to one more bag, which is cut off.
  const Tensor places = select(equal(indices, op.integer("padding_idx")), op.builder().size(bags), bag);
  const std::vector<std::string> modes{"sum", "mean", "amax"};
  const std::string& mode = modes.at(op.integer("mode"));
  const Tensor blank = full(op.builder(), {1, bags + 1, rows.size(1)}, rows.dtype, 0);
  return squeeze(narrow(scatter_reduce(mode, blank, places, unsqueeze(rows, 0), mode == "sum"), 1, 0, bags), 0);
}

}  // namespace

void add_searching(Registry& registry) {
  registry.add({"searchsorted.Tensor", "searchsorted.Scalar"}, search("sorted_sequence"));
  registry.add({"bucketize.Tensor", "bucketize.Scalar"}, search("boundaries"));
  registry.add({"repeat_interleave.Tensor"}, repeat_interleave);
  registry.add({"_embedding_bag", "_embedding_bag_forward_only"}, embedding_bag);
}

}  // namespace trtcore::convert
