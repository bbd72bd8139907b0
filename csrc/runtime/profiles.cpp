#include "runtime/profiles.h"

#include <algorithm>
#include <cmath>

#include "common/extremes.h"

namespace trtcore::runtime {
namespace {

std::size_t count_optima(std::span<const Symbol> symbols) {
  return symbols.empty() ? 0 : symbols.front().optimal.size();
}

Ints largest_shape(const Shape& shape, const SymbolRanges& ranges) {
  Ints sizes;
  for (const Size& size : shape) sizes.push_back(extremes(size, ranges).high);
  return sizes;
}

std::size_t cheapest_bucket(const Signature& signature, const Padding& padding, const SymbolValues& values) {
  for (const auto& [cost, optimum] : signature.buckets) {
    const auto fits = [&, at = optimum](const Symbol& symbol) { return values.at(symbol.name) <= symbol.optimal[at]; };
    if (!std::ranges::all_of(signature.symbols, fits)) continue;
    const bool is_wasteful = padding.slack > 0 && ceil_div(cost, padding.slack).value() > padding.cost.evaluate(values);
    return is_wasteful ? 0 : signature.profile_of_optimum(optimum);
  }
  return 0;
}

}  // namespace

std::vector<Single> find_singles(std::span<const Symbol> symbols) {
  std::vector<Single> singles;
  bool one_takes_every_size = false;
  for (std::size_t profile = 0; profile < count_optima(symbols); ++profile) {
    const std::size_t before = singles.size();
    for (const auto& [name, range, optimal] : symbols) {
      if (optimal.at(profile) == 1 && range.low == 1 && range.high > 1) singles.emplace_back(profile, name);
    }
    one_takes_every_size = one_takes_every_size || singles.size() == before;
  }
  if (!one_takes_every_size) singles.clear();
  return singles;
}

ShapeRange shape_range(const Shape& shape, std::span<const Symbol> symbols) {
  const SymbolRanges ranges = ranges_of(symbols);
  ShapeRange result;
  for (const Size& size : shape) {
    const auto [low, high] = extremes(size, ranges);
    result.smallest.push_back(std::max<std::int64_t>(low, 0));
    result.largest.push_back(high);
  }
  if (symbols.empty()) result.optimal.push_back(result.largest);

  const std::vector<Single> singles = find_singles(symbols);
  for (std::size_t optimum = 0; optimum < count_optima(symbols); ++optimum) {
    SymbolValues values;
    for (const Symbol& symbol : symbols) values[symbol.name] = symbol.optimal.at(optimum);
    result.optimal.push_back(evaluate(shape, values));
    if (singles.empty()) continue;
    SymbolRanges narrowed = ranges;
    for (const auto& [profile, name] : singles) {
      if (profile == optimum) narrowed.at(name).high = 1;
    }
    result.ceilings.push_back(largest_shape(shape, narrowed));
  }
  return result;
}

std::vector<Profile> optimization_profiles(const std::map<std::string, ShapeRange>& inputs, bool specialized) {
  std::vector<Profile> profiles;
  for (const auto& [name, range] : inputs) {
    if (range.smallest == range.largest) continue;
    std::size_t count = 0;
    const auto add = [&, &name = name](const Ints& smallest, const Ints& optimal, const Ints& largest) {
      if (count == profiles.size()) profiles.emplace_back();
      profiles[count++][name] = {smallest, optimal, largest};
    };
    if (specialized) add(range.smallest, range.optimal.at(0), range.largest);
    for (std::size_t optimum = 0; optimum < range.optimal.size(); ++optimum) {
      const Ints& optimal = range.optimal[optimum];
      if (specialized) {
        add(optimal, optimal, optimal);
      } else {
        add(range.smallest, optimal, range.ceilings.empty() ? range.largest : range.ceilings.at(optimum));
      }
    }
  }
  return profiles;
}

std::size_t Signature::profile_for(const SymbolValues& values) const {
  if (profile_count() == 1) return 0;
  if (padding) return cheapest_bucket(*this, *padding, values);
  if (specialized) {
    for (std::size_t index = 0; index < optimum_count(); ++index) {
      const auto is_optimal = [&](const Symbol& symbol) { return values.at(symbol.name) == symbol.optimal[index]; };
      if (std::ranges::all_of(symbols, is_optimal)) return profile_of_optimum(index);
    }
    return 0;
  }
  std::vector<double> distances(optimum_count());
  for (const Symbol& symbol : symbols) {
    const double size = std::log1p(values.at(symbol.name));
    for (std::size_t profile = 0; profile < distances.size(); ++profile) {
      distances[profile] += std::abs(size - std::log1p(symbol.optimal[profile]));
    }
  }
  for (const auto& [profile, symbol] : singles) {
    if (values.at(symbol) != 1) distances[profile] = HUGE_VAL;
  }
  return std::ranges::min_element(distances) - distances.begin();
}

}  // namespace trtcore::runtime
