// Joins the compiler's padding to the signature from which the runtime learns of it.
#include <algorithm>

#include "bindings/bindings.h"
#include "convert/convert.h"
#include "padding/buckets.h"
#include "padding/pad.h"
#include "runtime/signature.h"

namespace trtcore::bindings {
namespace {

using runtime::Signature;

// The engine's symbols and all that guards tie to them, since a bucket must be a call that the program takes.
SymbolRanges tied_ranges(const Signature& engine, const Signature& program) {
  const SymbolRanges all = runtime::ranges_of(program.symbols);
  SymbolRanges tied = runtime::ranges_of(engine.symbols);
  for (std::size_t before = 0; std::exchange(before, tied.size()) < tied.size();) {
    for (const Size& guard : program.guards) {
      const std::set<std::string> names = guard.symbols();
      if (std::ranges::none_of(names, [&](const std::string& name) { return tied.contains(name); })) continue;
      for (const std::string& name : names) tied[name] = all.at(name);
    }
  }
  return tied;
}

std::pair<convert::Converted, Signature> pad(const convert::Converted& network, Signature engine,
                                             const Signature& program, const net::Limits& limits) {
  const padding::Domain domain(tied_ranges(engine, program), program.guards);
  std::vector<std::string> names;
  names.reserve(engine.symbols.size());
  for (const runtime::Symbol& symbol : engine.symbols) names.push_back(symbol.name);
  convert::Converted padded{padding::pad(network, names, domain, limits), network.checks};

  std::vector<SymbolValues> optima;
  for (std::size_t index = 0; index < program.optimum_count(); ++index) {
    std::erase_if(optima.emplace_back(program.optimum(index)),
                  [&](const auto& each) { return !domain.ranges().contains(each.first); });
  }
  const padding::Buckets buckets = padding::choose_buckets(network, optima, domain);
  for (runtime::Symbol& symbol : engine.symbols) {
    symbol.optimal.clear();
    for (const SymbolValues& bucket : buckets.sizes) symbol.optimal.push_back(bucket.at(symbol.name));
  }
  engine.singles.clear();
  engine.padding = runtime::Padding{buckets.cost, buckets.slack};
  engine.complete();
  return {std::move(padded), std::move(engine)};
}

}  // namespace

void bind_padding(py::module_& module) {
  module.def("pad", pad, "An engine's network for padded tensors, and its signature with the buckets as its optima.",
             "network"_a, "engine"_a, "program"_a, "limits"_a);
}

}  // namespace trtcore::bindings
