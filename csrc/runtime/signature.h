#pragma once

#include <cstdint>
#include <iosfwd>
#include <span>
#include <string>
#include <vector>

#include "common/dtype.h"
#include "common/size.h"

namespace trtcore::runtime {

struct Device {
  enum class Type : std::uint8_t { Cpu, Cuda };
  Type type = Type::Cpu;
  int index = 0;

  bool operator==(const Device&) const = default;
};
std::ostream& operator<<(std::ostream& out, const Device& device);

// In an output's shape, a size that only the driver can tell.
inline constexpr std::int64_t kOpenSize = -1;

// An input or output of a call. Its name is also that of the engine's tensor.
struct Binding {
  std::string name;
  DType dtype = DType::Other;
  Shape shape;
  // False for one that the engine does not have, because it is never read or always empty.
  bool bound = true;
};

// The name of an engine's last output, if it has checks. It is an int32 without axes.
inline constexpr std::string_view kFlagName = "%flag";

// A size that changes between calls.
struct Symbol {
  std::string name;
  Interval range{};
  // The size that each profile was tuned for.
  Ints optimal;
};

// An axis of an input whose size is `scale * symbol + offset`, from which the symbol is found.
struct SymbolSource {
  std::size_t symbol;
  std::size_t input;
  std::size_t axis;
  std::int64_t scale;
  std::int64_t offset;
};

// What the checks see of an argument.
struct Argument {
  DType dtype;
  std::span<const std::int64_t> sizes;
};

// Everything about a call but the engine: its inputs, outputs and options. docs/file-format.md has the text
// form.
struct Signature {
  // Throws LoadError for text that is malformed or of a later version.
  static Signature parse(const std::string& source);

  // Throws InputError unless the call fits, and gives the symbols' values. Dtypes are checked first.
  SymbolValues check(std::span<const Argument> arguments, std::span<const std::int64_t> sizes) const;
  // Whether the guards hold.
  bool admits(const SymbolValues& values) const;
  // The profile that was tuned for sizes nearest to these, of those that take them.
  std::size_t profile_for(const SymbolValues& values) const;
  std::size_t optimum_count() const { return symbols.empty() ? 1 : symbols.front().optimal.size(); }
  std::size_t profile_count() const { return optimum_count() + (specialized ? 1 : 0); }

  Device device;
  // Whether calls end with one more tensor, whose device takes the place of `device`.
  bool follows = false;
  std::string driver;
  // Whether the plan has no engine, so that the reference driver runs it on every device.
  bool host = false;
  // Whether an output has a kOpenSize.
  bool open = false;
  // Engines that name one lane take turns, and share their scratch memory.
  std::string lane;
  bool cuda_graphs = true;
  bool cast_inputs = false;
  // Whether the first profile takes every size, and each optimum has a further one that takes nothing else.
  bool specialized = false;
  std::vector<Symbol> symbols;
  // Pairs of a profile and a symbol that it takes only as 1.
  std::vector<std::pair<std::size_t, std::string>> singles;
  std::vector<Binding> inputs;
  std::vector<Binding> outputs;
  // Symbols whose values the operator gets in `sizes`, in order.
  std::vector<std::string> passed;
  // Engine inputs that carry a symbol as their length, and whose elements are never read.
  std::vector<Binding> rulers;
  // Each must not be 0.
  std::vector<Size> guards;
  std::vector<SymbolSource> sources;
  // What each of the engine's checks of values says when it fails.
  std::vector<std::string> checks;
  // Whether the flag of those checks is also the last of `outputs`.
  bool gives_flag = false;
  // The inputs that the program changes in place.
  std::vector<std::size_t> written;
};

}  // namespace trtcore::runtime
