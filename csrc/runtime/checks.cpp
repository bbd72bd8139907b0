// Checks a call against its signature. No message is formatted unless a check fails.
#include <algorithm>

#include "common/errors.h"
#include "runtime/signature.h"

namespace trtcore::runtime {
namespace {

constexpr const char* kRangeRemedy = "trtcore.Input(min_shape=..., opt_shape=..., max_shape=...)";

Shape shape_of(const Argument& argument) { return {argument.sizes.begin(), argument.sizes.end()}; }

[[noreturn]] void refuse_shape(const Signature& signature, const Binding& input, const Argument& argument,
                               const std::string& remedy) {
  throw InputError("input '", input.name, "' must have shape ", signature.describe_shape(input), ", but has shape ",
                   shape_of(argument), ". ", remedy);
}

[[noreturn]] void refuse_size(const Signature& signature, const Binding& input, const Argument& argument,
                              std::size_t axis) {
  refuse_shape(signature, input, argument,
               text("Resize axis ", axis, ", or compile again with a range that holds it: ", kRangeRemedy, "."));
}

[[noreturn]] void refuse_disagreement(const Signature& signature, std::span<const Argument> arguments,
                                      std::size_t input, std::size_t axis, std::int64_t expected) {
  const Binding& binding = signature.inputs[input];
  const auto symbols = binding.shape[axis].symbols();
  for (const SymbolSource& source : signature.sources) {
    if (!symbols.contains(signature.symbols[source.symbol].name)) continue;
    if (source.input == input && source.axis == axis) {
      refuse_shape(signature, binding, arguments[input],
                   text("Axis ", axis, " goes in steps of ", source.scale, "; resize it, say to ", expected, "."));
    }
    throw InputError("axis ", axis, " of input '", binding.name, "' must have size ", expected, " to go with axis ",
                     source.axis, " of input '", signature.inputs[source.input].name, "', which has shape ",
                     shape_of(arguments[source.input]), ", but it has shape ", shape_of(arguments[input]),
                     ". Make the two agree.");
  }
  refuse_size(signature, binding, arguments[input], axis);
}

void check_count(const Signature& signature, std::size_t tensors, std::size_t sizes) {
  if (tensors != signature.inputs.size()) {
    std::string names;
    for (const Binding& input : signature.inputs) names += (names.empty() ? "" : ", ") + input.name;
    throw InputError("expected ", signature.inputs.size(), " tensors (", names, "), but got ", tensors,
                     ". Pass the same arguments as when compiling.");
  }
  if (sizes != signature.passed.size()) {
    throw InputError("expected ", signature.passed.size(), " sizes beside the tensors, but got ", sizes);
  }
}

void check_dtypes_and_ranks(const Signature& signature, std::span<const Argument> arguments) {
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const Binding& input = signature.inputs[index];
    if (arguments[index].dtype == input.dtype || signature.cast_inputs) continue;
    throw InputError("input '", input.name, "' must be ", input.dtype, ", but is ", arguments[index].dtype,
                     ". Convert it with .to(torch.", input.dtype, "), or compile with cast_inputs=True.");
  }
  for (std::size_t index = 0; index < arguments.size(); ++index) {
    const Binding& input = signature.inputs[index];
    if (arguments[index].sizes.size() == input.shape.size()) continue;
    refuse_shape(signature, input, arguments[index],
                 text("Give it ", input.shape.size(), " axes, as with .unsqueeze(0) for a missing batch axis."));
  }
}

SymbolValues find_symbols(const Signature& signature, std::span<const Argument> arguments,
                          std::span<const std::int64_t> sizes) {
  SymbolValues values;
  for (std::size_t index = 0; index < sizes.size(); ++index) values[signature.passed[index]] = sizes[index];
  for (const SymbolSource& source : signature.sources) {
    const Symbol& symbol = signature.symbols[source.symbol];
    const std::int64_t value =
        floor_div(Size(arguments[source.input].sizes[source.axis]) - source.offset, source.scale).value();
    if (value < symbol.range.low || value > symbol.range.high) {
      refuse_size(signature, signature.inputs[source.input], arguments[source.input], source.axis);
    }
    values[symbol.name] = value;
  }
  for (const Symbol& symbol : signature.symbols) {
    const std::int64_t value = values.at(symbol.name);
    if (value >= symbol.range.low && value <= symbol.range.high) continue;
    throw InputError("a size must lie in ", symbol.range.low, "..", symbol.range.high, ", but is ", value);
  }
  return values;
}

}  // namespace

SymbolValues Signature::check(std::span<const Argument> arguments, std::span<const std::int64_t> sizes) const {
  check_count(*this, arguments.size(), sizes.size());
  check_dtypes_and_ranks(*this, arguments);
  SymbolValues values = find_symbols(*this, arguments, sizes);
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    for (std::size_t axis = 0; axis < inputs[input].shape.size(); ++axis) {
      const std::int64_t expected = inputs[input].shape[axis].evaluate(values);
      if (arguments[input].sizes[axis] != expected) refuse_disagreement(*this, arguments, input, axis, expected);
    }
  }
  if (admits(values)) return values;

  std::string shapes;
  for (std::size_t input = 0; input < inputs.size(); ++input) {
    shapes += text(input == 0 ? "'" : ", '", inputs[input].name, "' ", shape_of(arguments[input]));
  }
  throw InputError("the model takes another path for the shapes ", shapes,
                   " than any that was captured. Use other sizes, or compile again with these as opt_shape.");
}

bool Signature::admits(const SymbolValues& values) const {
  return std::ranges::all_of(guards, [&](const Size& guard) { return guard.evaluate(values) != 0; });
}

std::optional<std::size_t> first_accepting(std::span<const Signature* const> signatures,
                                           std::span<const Argument> arguments) {
  for (std::size_t index = 0; index < signatures.size(); ++index) {
    try {
      signatures[index]->check(arguments, {});
      return index;
    } catch (const InputError&) {
      continue;
    }
  }
  return std::nullopt;
}

}  // namespace trtcore::runtime
