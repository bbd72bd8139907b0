#include "convert/checks.h"

#include <limits>
#include <ranges>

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

// The largest element of a tensor of numbers that are not negative, or 0.
Tensor largest(const Tensor& x) {
  const Size count = volume(x.shape);
  Tensor all = reshape(x, {count});
  // So that the result does not rest on what TensorRT makes of no elements.
  if (x.builder->bounds(count).low <= 0) all = net::concat({all, full(*x.builder, {1}, all.dtype, 0)}, 0);
  return reshape(count == 1 ? all : reduce("MAX", all, {0}, false), {});
}

}  // namespace

bool Checks::is_known_within(const Tensor& x, const Size& low, const Size& high) const {
  const auto found = ranges_.find(x.id);
  return found != ranges_.end() && graph::lies_within(found->second, low, high, symbols_);
}

void Checks::refuse_if(const Tensor& wrong, const std::string& problem) {
  if (wrong.empty() || is_constant_without(wrong, 1)) return;
  failures_.push_back({wrong, largest(numeric(wrong)) > 0});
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

std::vector<Tensor> Checks::outcomes() const {
  std::vector<Tensor> found(failures_.size());
  // An earlier check has a higher rank.
  const auto rank = [&](std::size_t number) { return failures_.size() - number; };
  for (std::size_t first = 0; first < failures_.size(); ++first) {
    if (found[first].present()) continue;
    const Tensor& wrong = failures_[first].elements;
    std::vector<std::size_t> alike;
    for (std::size_t number = first; number < failures_.size(); ++number) {
      if (failures_[number].elements.shape == wrong.shape) alike.push_back(number);
    }
    if (alike.size() == 1 || volume(wrong.shape) == 1) {
      found[first] = failures_[first].any;
      continue;
    }
    Tensor ranks = wrong.builder->scalar(DType::Int32, 0);
    for (const std::size_t number : alike | std::views::reverse) {
      ranks = select(failures_[number].elements, like(ranks, rank(number)), ranks);
    }
    const Tensor highest = largest(ranks);
    for (const std::size_t number : alike) found[number] = equal(highest, like(highest, rank(number)));
  }
  return found;
}

Tensor Checks::flag() const {
  const std::vector<Tensor> failed = outcomes();
  Tensor first = failed.front().builder->scalar(DType::Int32, -1);
  for (std::size_t number = failed.size(); number > 0; --number) {
    first = select(failed[number - 1], like(first, number), first);
  }
  return first;
}

}  // namespace trtcore::convert
