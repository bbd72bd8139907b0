#include "common/extremes.h"

#include <algorithm>
#include <cmath>

namespace trtcore {
namespace {

constexpr double kLongestSweep = 1 << 23;
// Doubles hold every integer up to here.
constexpr double kLargestExact = 1LL << 53;

double value_at(const Size& size, const SymbolValues& point);

// A range may hold sizes at which the model would divide by zero. No call has them, so the quotient counts as 0.
double value_at(const Size::Atom& atom, const SymbolValues& point) {
  if (atom.kind == Size::Kind::Symbol) return static_cast<double>(point.at(atom.text));
  const double a = value_at(atom.operands[0], point);
  const double b = value_at(atom.operands[1], point);
  if (atom.kind == Size::Kind::FloorDiv) return b == 0 ? 0 : std::floor(a / b);
  return atom.kind == Size::Kind::Min ? std::min(a, b) : std::max(a, b);
}

double value_at(const Size& size, const SymbolValues& point) {
  auto sum = static_cast<double>(size.offset());
  for (const Size::Term& term : size.terms()) {
    auto product = static_cast<double>(term.coefficient);
    for (const auto& factor : term.factors) product *= value_at(*factor, point);
    sum += product;
  }
  return sum;
}

// The values of a size while one symbol runs through its range.
struct Sweep {
  double least = HUGE_VAL;
  double greatest = -HUGE_VAL;
  bool grows = true;
};

Sweep sweep(const Size& size, SymbolValues point, const std::string& symbol, Interval range) {
  Sweep seen;
  std::int64_t& moving = point.at(symbol);
  for (std::int64_t step = 0; step <= range.high - range.low; ++step) {
    moving = range.low + step;
    const double value = value_at(size, point);
    seen = {std::min(seen.least, value), std::max(seen.greatest, value), seen.grows && value >= seen.greatest};
  }
  return seen;
}

}  // namespace

Interval extremes(const Size& size, const SymbolRanges& ranges) {
  const Interval bounds = size.bounds(ranges);
  const auto exactly = [&](double low, double high) {
    const bool is_exact = std::abs(low) < kLargestExact && std::abs(high) < kLargestExact;
    return is_exact ? Interval{static_cast<std::int64_t>(low), static_cast<std::int64_t>(high)} : bounds;
  };
  const std::set<std::string> symbols = size.symbols();
  SymbolValues smallest;
  SymbolValues largest;
  for (const std::string& symbol : symbols) {
    const auto [low, high] = ranges.at(symbol);
    if (static_cast<double>(high) - static_cast<double>(low) > kLongestSweep) return bounds;
    smallest[symbol] = low;
    largest[symbol] = high;
  }
  const Interval ends = exactly(value_at(size, smallest), value_at(size, largest));
  if (ends == bounds) return bounds;

  for (const std::string& symbol : symbols) {
    const Sweep seen = sweep(size, smallest, symbol, ranges.at(symbol));
    if (symbols.size() == 1) return exactly(seen.least, seen.greatest);
    if (!seen.grows || !sweep(size, largest, symbol, ranges.at(symbol)).grows) return bounds;
  }
  return ends;
}

}  // namespace trtcore
