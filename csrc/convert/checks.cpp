#include "convert/checks.h"

#include <limits>

#include "convert/composed.h"
#include "graph/value_ranges.h"

namespace trtcore::convert {
namespace {

constexpr std::int64_t kLargest = std::numeric_limits<std::int32_t>::max();

bool is_constant_without(const Tensor& x, std::int64_t value) {
  const auto weights = x.builder->weights(x);
  if (!weights) return false;
  for (std::int64_t at = 0; at < weights->count(); ++at) {
    if (weights->at(at).integer() == value) return false;
  }
  return true;
}

}  // namespace

bool Checks::is_known_within(const Tensor& x, const Size& low, const Size& high) const {
  const auto found = ranges_.find(x.id);
  return found != ranges_.end() && graph::lies_within(found->second, low, high, symbols_);
}

void Checks::refuse_if(const Tensor& wrong, const std::string& problem) {
  if (wrong.empty() || is_constant_without(wrong, 1)) return;
  const Size count = volume(wrong.shape);
  Tensor all = reshape(numeric(wrong), {count});
  // So that the result does not rest on what TensorRT makes of no elements.
  if (wrong.builder->bounds(count).low <= 0) all = net::concat({all, full(*wrong.builder, {1}, all.dtype, 0)}, 0);
  failures_.push_back(reshape(count == 1 ? all : reduce("MAX", all, {0}, false), {}) > 0);
  messages_.push_back(preface_ + problem);
}

void Checks::require_all(const Tensor& holds, const std::string& problem) {
  if (!is_known_within(holds, 1, 1) && !is_constant_without(holds, 0)) refuse_if(!holds, problem);
}

void Checks::require_index(const Tensor& index, const Size& length, Negative negative) {
  const Size first = negative == Negative::FromEnd ? -length : 0;
  if (is_known_within(index, first, length - 1) || !made_.insert(text(index.id, " ", first, " ", length)).second)
    return;
  const Tensor wide = cast(index, DType::Int64);
  const std::string allowed = length.known()                  ? text(first, "..", length - 1)
                              : negative == Negative::FromEnd ? "-size..size-1"
                                                              : "0..size-1";
  refuse_if((wide < index.builder->size(first)) | (wide > index.builder->size(length - 1)),
            text("an index is out of range. It must lie in ", allowed, "."));
}

void Checks::require_divisor(const Tensor& divisor) {
  if (is_float(divisor.dtype) || is_constant_without(divisor, 0)) return;
  if (is_known_within(divisor, 1, kLargest) || !made_.insert(text(divisor.id)).second) return;
  refuse_if(equal(numeric(divisor), 0), "an integer is divided by zero.");
}

Tensor Checks::flag() const {
  net::Builder& builder = *failures_.front().builder;
  Tensor first = builder.scalar(DType::Int32, -1);
  for (std::size_t number = failures_.size(); number > 0; --number) {
    first = select(failures_[number - 1], like(first, number), first);
  }
  return first;
}

}  // namespace trtcore::convert
