#include "runtime/overlap.h"

#include <algorithm>
#include <functional>
#include <map>

namespace trtcore::runtime {
namespace {

// Past this many trials, tensors count as overlapping.
constexpr int kMostTrials = 1 << 16;

// For each step in bytes, largest first, how often it may be taken.
using Steps = std::map<std::int64_t, std::int64_t, std::greater<>>;

bool is_empty(const Footprint& x) { return std::ranges::find(x.sizes, 0) != x.sizes.end(); }

// The distance in bytes from the tensor's first byte to its last.
std::int64_t reach(const Footprint& x) {
  std::int64_t elements = 1;
  for (std::size_t axis = 0; axis < x.sizes.size(); ++axis) elements += (x.sizes[axis] - 1) * x.strides[axis];
  return (elements * static_cast<std::int64_t>(x.item_size)) - 1;
}

void add_steps(const Footprint& x, Steps& steps) {
  const auto bytes = static_cast<std::int64_t>(x.item_size);
  steps[1] += bytes - 1;
  for (std::size_t axis = 0; axis < x.sizes.size(); ++axis) {
    if (x.strides[axis] > 0) steps[x.strides[axis] * bytes] += x.sizes[axis] - 1;
  }
}

// Whether the steps from `next` on, which come to `total`, can make up `distance`.
bool can_cover(const Steps& steps, Steps::const_iterator next, std::int64_t total, std::int64_t distance, int& trials) {
  if (next == steps.end()) return distance == 0;
  const auto [step, most] = *next;
  const std::int64_t rest = total - (step * most);
  for (std::int64_t count = std::min(most, distance / step); count >= 0 && distance - (count * step) <= rest; --count) {
    ++trials;
    if (trials > kMostTrials || can_cover(steps, std::next(next), rest, distance - (count * step), trials)) return true;
  }
  return false;
}

}  // namespace

bool overlaps_itself(const Footprint& x) {
  if (is_empty(x)) return false;
  std::multimap<std::int64_t, std::int64_t> sizes_by_stride;
  for (std::size_t axis = 0; axis < x.sizes.size(); ++axis) sizes_by_stride.emplace(x.strides[axis], x.sizes[axis]);
  std::int64_t covered = 1;
  for (const auto& [stride, size] : sizes_by_stride) {
    if (size > 1 && stride < covered) return true;
    covered += (size - 1) * stride;
  }
  return false;
}

// A walk up from the first byte of one meets a walk down from the last byte of the other.
bool overlap(const Footprint& a, const Footprint& b) {
  if (is_empty(a) || is_empty(b)) return false;
  const std::int64_t distance = static_cast<std::int64_t>(b.address - a.address) + reach(b);
  const std::int64_t total = reach(a) + reach(b);
  if (distance < 0 || distance > total) return false;
  Steps steps;
  add_steps(a, steps);
  add_steps(b, steps);
  int trials = 0;
  return can_cover(steps, steps.begin(), total, distance, trials);
}

}  // namespace trtcore::runtime
