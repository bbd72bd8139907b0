#include "padding/layout.h"

#include <algorithm>

#include "common/errors.h"

namespace trtcore::padding {
namespace {

// The whole number by which `part` must be multiplied to give `whole` in every call, if there is one.
std::optional<std::int64_t> multiple(const Size& whole, const Size& part, const Domain& domain) {
  const std::int64_t largest = part.bounds(domain.ranges()).high;
  const std::int64_t times = largest > 0 ? whole.bounds(domain.ranges()).high / largest : 0;
  return times > 0 && domain.are_same(part * times, whole) ? std::optional(times) : std::nullopt;
}

// Takes the factors of an axis of this size from the inner end of `rest`. The outermost of them may be a fixed part
// of a factor, since rows of a fixed length are true or padding as a whole.
std::optional<Factors> take_inner(Factors& rest, const Size& size, const Domain& domain) {
  for (Factors taken;; rest.pop_back()) {
    const auto times = multiple(size, volume(taken), domain);
    if (times == 1) return taken;
    if (rest.empty()) return std::nullopt;
    if (times && domain.are_same(floor_div(rest.back(), *times) * *times, rest.back())) {
      rest.back() = floor_div(rest.back(), *times);
      taken.insert(taken.begin(), *times);
      return taken;
    }
    taken.insert(taken.begin(), rest.back());
  }
}

}  // namespace

Factors merged(const Layout& axes, const Domain& domain) {
  Factors factors;
  for (const Factors& axis : axes) {
    for (const Size& size : axis) {
      if (domain.is_one(size)) continue;
      if (domain.is_fixed(size) && !factors.empty()) {
        factors.back() = factors.back() * size;
      } else {
        factors.push_back(size);
      }
    }
  }
  return factors.empty() ? Factors{1} : factors;
}

Layout plain_layout(const Shape& shape, const Domain& domain) {
  Layout layout;
  for (const Size& size : shape) {
    require(domain.grows(size), "it has a size that may shrink when the inputs grow");
    layout.push_back({size});
  }
  return layout;
}

std::optional<Layout> reshaped(const Layout& layout, const Shape& shape, const Domain& domain) {
  Factors rest = merged(layout, domain);
  Layout result(shape.size(), {1});
  const auto outermost = std::ranges::find_if(shape, [&](const Size& size) { return !domain.is_one(size); });
  for (auto axis = std::ssize(shape) - 1; axis >= outermost - shape.begin(); --axis) {
    // The volumes are equal, so what is left fits the outermost axis.
    const auto taken = shape.begin() + axis == outermost ? rest : take_inner(rest, shape[axis], domain);
    if (!taken) return std::nullopt;
    result[axis] = merged({*taken}, domain);
  }
  return result;
}

}  // namespace trtcore::padding
