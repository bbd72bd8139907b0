#include "padding/domain.h"

#include <algorithm>
#include <limits>
#include <ranges>
#include <utility>

#include "common/errors.h"

namespace trtcore::padding {
namespace {

constexpr double kMostTried = 1 << 16;

bool remembered(std::map<std::string, bool>& answers, const std::string& question, const std::function<bool()>& find) {
  if (!answers.contains(question)) answers.emplace(question, find());
  return answers.at(question);
}

// Steps to the next values, and says whether there are any.
bool advance(SymbolValues& values, const SymbolRanges& ranges) {
  for (auto& [name, value] : std::views::reverse(values)) {
    if (++value <= ranges.at(name).high) return true;
    value = ranges.at(name).low;
  }
  return false;
}

}  // namespace

bool Domain::admits(const SymbolValues& values) const {
  return std::ranges::all_of(guards_, [&](const Size& guard) {
    const auto is_given = [&](const std::string& name) { return values.contains(name); };
    try {
      return !std::ranges::all_of(guard.symbols(), is_given) || guard.evaluate(values) != 0;
    } catch (const InputError&) {
      return false;
    }
  });
}

bool Domain::always(const Shape& sizes, const std::function<bool(const Ints&)>& holds) const {
  SymbolValues values;
  for (const Size& size : sizes) {
    for (const std::string& name : size.symbols()) values[name] = ranges_.at(name).low;
  }
  double count = 1;
  for (const auto& [name, low] : values) count *= static_cast<double>(ranges_.at(name).high - low + 1);
  if (count > kMostTried) return false;
  try {
    for (bool more = true; more; more = advance(values, ranges_)) {
      if (admits(values) && !holds(evaluate(sizes, values))) return false;
    }
  } catch (const InputError&) {
    return false;
  }
  return true;
}

bool Domain::is_fixed(const Size& size) const {
  const auto [low, high] = size.bounds(ranges_);
  return low == high;
}

bool Domain::are_same(const Size& a, const Size& b) const {
  if (const Size gap = a - b; is_fixed(gap)) return gap.bounds(ranges_).low == 0;
  return remembered(answers_, text(a, " is ", b),
                    [&] { return always({a, b}, [](const Ints& at) { return at[0] == at[1]; }); });
}

bool Domain::is_positive(const Size& size) const {
  return size.bounds(ranges_).low > 0 || always({size}, [](const Ints& at) { return at[0] > 0; });
}

bool Domain::are_one_together(const Size& a, const Size& b) const {
  if (a == b || std::min(a.bounds(ranges_).low, b.bounds(ranges_).low) > 1) return true;
  return remembered(answers_, text(a, " is 1 with ", b),
                    [&] { return always({a, b}, [](const Ints& at) { return (at[0] == 1) == (at[1] == 1); }); });
}

bool Domain::grows_by_form(const Size& size) const {
  const auto atom_grows = [&](const Size::Atom& atom) {
    if (atom.kind == Size::Kind::Symbol) return true;
    const Size& second = atom.operands[1];
    const bool divides = atom.kind == Size::Kind::FloorDiv;
    return grows(atom.operands[0]) && (divides ? is_fixed(second) && is_positive(second) : grows(second));
  };
  const auto is_never_negative = [&](const Size::Atom& atom) {
    return std::ranges::all_of(atom.operands, [&](const Size& each) { return each.bounds(ranges_).low >= 0; });
  };
  return std::ranges::all_of(size.terms(), [&](const Size::Term& term) {
    return term.coefficient > 0 && std::ranges::all_of(term.factors, [&](const auto& atom) {
             return atom_grows(*atom) && (term.factors.size() == 1 || is_never_negative(*atom));
           });
  });
}

bool Domain::grows(const Size& size) const {
  if (is_fixed(size)) return true;
  return remembered(answers_, text(size, " grows"), [&] {
    if (grows_by_form(size)) return true;
    std::int64_t last = std::numeric_limits<std::int64_t>::min();
    return size.symbols().size() == 1 &&
           always({size}, [&](const Ints& at) { return std::exchange(last, at[0]) <= at[0]; });
  });
}

}  // namespace trtcore::padding
