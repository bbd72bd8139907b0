// Keeps a signature's fields consistent, whether they were read from text or set one by one.
#include "runtime/signature.h"

#include <algorithm>
#include <limits>

#include "common/errors.h"

namespace trtcore::runtime {
namespace {

constexpr std::size_t kMostBuckets = 1024;

// The text form has no quoting.
void require_fits_text(const Signature& signature) {
  const auto require_none_of = [](const char* separators, const std::string& field) {
    if (field.find_first_of(separators) != std::string::npos) throw LoadError("a signature cannot hold '", field, "'");
  };
  constexpr const char* kSpaces = " \t\n\v\f\r";
  require_none_of(kSpaces, signature.driver);
  require_none_of(kSpaces, signature.lane);
  for (const Symbol& symbol : signature.symbols) require_none_of(kSpaces, symbol.name);
  for (const std::string& message : signature.checks) require_none_of("\n", message);
  for (const auto* bindings : {&signature.inputs, &signature.size_inputs, &signature.outputs}) {
    for (const Binding& binding : *bindings) require_none_of("\n", binding.name);
  }
}

void require_ranges(const Signature& signature) {
  for (const Symbol& symbol : signature.symbols) {
    if (symbol.range.low > symbol.range.high) throw LoadError("the size '", symbol.name, "' has an empty range");
    const std::size_t profiles = symbol.optimal.size();
    if (profiles == 0 || profiles != signature.optimum_count()) throw LoadError("the signature's profiles differ");
  }
}

void require_declared(const Signature& signature) {
  std::set<std::string> used(signature.passed.begin(), signature.passed.end());
  for (const auto& [profile, symbol] : signature.singles) {
    if (profile >= signature.optimum_count()) throw LoadError("the signature has no profile ", profile);
    used.insert(symbol);
  }
  for (const Size& guard : signature.guards) used.merge(guard.symbols());
  if (signature.padding) used.merge(signature.padding->cost.symbols());
  for (const auto* bindings : {&signature.inputs, &signature.size_inputs, &signature.outputs}) {
    for (const Binding& binding : *bindings) {
      for (const Size& size : binding.shape) used.merge(size.symbols());
    }
  }
  for (const Symbol& symbol : signature.symbols) used.erase(symbol.name);
  if (!used.empty()) throw LoadError("the signature has no range for the size '", *used.begin(), "'");
}

void find_sources(Signature& signature) {
  signature.sources.clear();
  std::map<std::string, SymbolSource> first;
  for (std::size_t input = 0; input < signature.inputs.size(); ++input) {
    const Shape& shape = signature.inputs[input].shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis].terms().size() != 1) continue;
      const auto& [scale, factors] = shape[axis].terms().front();
      if (factors.size() > 1) continue;
      first.try_emplace(factors.front()->text, SymbolSource{0, input, axis, scale, shape[axis].offset()});
    }
  }
  const std::set<std::string> passed(signature.passed.begin(), signature.passed.end());
  for (std::size_t symbol = 0; symbol < signature.symbols.size(); ++symbol) {
    const std::string& name = signature.symbols[symbol].name;
    if (passed.contains(name)) continue;
    if (!first.contains(name)) throw LoadError("no input of the signature gives the size '", name, "'");
    signature.sources.emplace_back(first.at(name)).symbol = symbol;
  }
}

void find_flag(Signature& signature) {
  signature.gives_flag = false;
  if (signature.checks.empty() || signature.outputs.empty() || signature.outputs.back().name != kFlagName) return;
  const Binding& flag = signature.outputs.back();
  if (flag.dtype != DType::Int32 || !flag.shape.empty() || !flag.bound) throw LoadError("the flag has the wrong type");
  signature.gives_flag = true;
}

void find_open(Signature& signature) {
  signature.open = std::ranges::any_of(signature.outputs, [](const Binding& output) {
    return std::ranges::find(output.shape, Size(kOpenSize)) != output.shape.end();
  });
  if (signature.open && !std::ranges::all_of(signature.outputs, &Binding::bound)) {
    throw LoadError("the signature has open sizes beside an output that the engine lacks");
  }
}

void find_buckets(Signature& signature) {
  signature.buckets.clear();
  if (!signature.padding) return;
  const auto is_too_long = [](const Symbol& x) { return x.range.high > std::numeric_limits<std::int32_t>::max(); };
  const auto has_too_many_axes = [](const Binding& x) { return x.bound && x.shape.size() > kMostPaddedAxes; };
  if (signature.symbols.empty() || signature.open || signature.optimum_count() > kMostBuckets ||
      std::ranges::any_of(signature.symbols, is_too_long) || std::ranges::any_of(signature.inputs, has_too_many_axes) ||
      std::ranges::any_of(signature.outputs, has_too_many_axes)) {
    throw LoadError("the shapes of the signature cannot be padded");
  }
  for (std::size_t index = 0; index < signature.optimum_count(); ++index) {
    signature.buckets.emplace_back(signature.padding->cost.evaluate(signature.optimum(index)), index);
  }
  std::ranges::sort(signature.buckets);
}

}  // namespace

SymbolRanges ranges_of(std::span<const Symbol> symbols) {
  SymbolRanges ranges;
  for (const Symbol& symbol : symbols) ranges[symbol.name] = symbol.range;
  return ranges;
}

void Signature::complete() {
  require_fits_text(*this);
  require_ranges(*this);
  require_declared(*this);
  for (const std::size_t index : written) {
    if (index >= inputs.size()) throw LoadError("the signature has no input ", index);
  }
  // With fixed shapes there is one profile, and nothing to specialise.
  specialized = (specialized || padding) && !symbols.empty();
  find_sources(*this);
  find_flag(*this);
  find_open(*this);
  find_buckets(*this);
}

SymbolValues Signature::optimum(std::size_t index) const {
  SymbolValues values;
  for (const Symbol& symbol : symbols) values[symbol.name] = symbol.optimal.at(index);
  return values;
}

Signature Signature::located(Device new_device, std::string new_driver) const {
  Signature copy = *this;
  copy.device = new_device;
  copy.driver = std::move(new_driver);
  copy.follows = false;
  require_fits_text(copy);
  return copy;
}

Signature Signature::following() const {
  // On the CPU the reference executor runs every call, so there it was not necessarily chosen.
  Signature copy = located({}, device.type == Device::Type::Cpu ? std::string(kTensorRTDriver) : actual_driver());
  copy.follows = true;
  return copy;
}

std::string Signature::describe_shape(const Binding& binding) const {
  const SymbolRanges ranges = ranges_of(symbols);
  std::string sizes;
  for (const Size& size : binding.shape) {
    const auto [low, high] = size.bounds(ranges);
    if (!sizes.empty()) sizes += ", ";
    sizes += size == kOpenSize ? "?" : low == high ? text(low) : text(low, "..", high);
  }
  return "[" + sizes + "]";
}

}  // namespace trtcore::runtime
