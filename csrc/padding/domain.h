#pragma once

#include <functional>

#include "common/size.h"

namespace trtcore::padding {

// The values that the symbols can have in a call, and what is certain about sizes over all of them. Each question is
// answered with false unless the answer is proved.
class Domain {
 public:
  // Each guard must not be 0.
  Domain(SymbolRanges ranges, std::vector<Size> guards) : ranges_(std::move(ranges)), guards_(std::move(guards)) {}

  const SymbolRanges& ranges() const { return ranges_; }
  // Whether the values meet every guard that is about these symbols alone.
  bool admits(const SymbolValues& values) const;

  // Whether the size is the same in every call, and so has no padding.
  bool is_fixed(const Size& size) const;
  bool is_one(const Size& size) const { return size.bounds(ranges_) == Interval{1, 1}; }
  bool are_same(const Size& a, const Size& b) const;
  bool is_positive(const Size& size) const;
  // Whether the two are 1 in the same calls. Two sizes that broadcast are then equal.
  bool are_one_together(const Size& a, const Size& b) const;
  // Whether the size never shrinks when a symbol grows, so that a larger call has room for it.
  bool grows(const Size& size) const;

 private:
  // Tries every admitted value of the symbols in these sizes, the last symbol fastest, unless there are too many.
  bool always(const Shape& sizes, const std::function<bool(const Ints&)>& holds) const;
  bool grows_by_form(const Size& size) const;

  SymbolRanges ranges_;
  std::vector<Size> guards_;
  // The answers that took a search, by their questions.
  mutable std::map<std::string, bool> answers_;
};

}  // namespace trtcore::padding
