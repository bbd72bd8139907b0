#pragma once

#include <cstdint>
#include <iosfwd>
#include <optional>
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

  // Reads PyTorch's form, such as "cuda:0". Throws LoadError for any other kind of device.
  static Device parse(const std::string& source);
  bool operator==(const Device&) const = default;
};
std::ostream& operator<<(std::ostream& out, const Device& device);

// The drivers that a signature may name. The reference executor alone takes host memory.
inline constexpr std::string_view kTensorRTDriver = "tensorrt";
inline constexpr std::string_view kReferenceDriver = "reference";

// In an output's shape, a size that only the driver can tell.
inline constexpr std::int64_t kOpenSize = -1;

// An input or output of a call. Its name is also that of the engine's tensor.
struct Binding {
  std::string name;
  DType dtype = DType::Other;
  Shape shape;
  // False for one that the engine does not have, because it is never read or always empty.
  bool bound = true;

  bool operator==(const Binding&) const = default;
};

// The name of an engine's last output, if it has checks. It is an int32 without axes.
inline constexpr std::string_view kFlagName = "%flag";

// The name of a padded engine's last input: an int32 for each symbol, with its value before padding.
inline constexpr std::string_view kSizesName = "%sizes";
inline constexpr std::size_t kMostPaddedAxes = 8;

// How the calls of a padded engine choose among its optima, which are its buckets.
struct Padding {
  // What a call takes, in any unit.
  Size cost;
  // A bucket that costs more than so many times the call itself is not used. With 0 there is no such limit.
  std::int64_t slack = 0;

  bool operator==(const Padding&) const = default;
};

// A size that changes between calls.
struct Symbol {
  std::string name;
  Interval range{};
  // The size that each profile was tuned for.
  Ints optimal;

  bool operator==(const Symbol&) const = default;
};
SymbolRanges ranges_of(std::span<const Symbol> symbols);

// A profile, and a symbol that it takes only as 1.
using Single = std::pair<std::size_t, std::string>;

// An axis of an input whose size is `scale * symbol + offset`, from which the symbol is found.
struct SymbolSource {
  std::size_t symbol;
  std::size_t input;
  std::size_t axis;
  std::int64_t scale;
  std::int64_t offset;

  bool operator==(const SymbolSource&) const = default;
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
  // The text that `parse` reads, in the latest version.
  std::string str() const;
  // Works out the derived fields. Call it after setting the others. Throws LoadError if they contradict each other.
  void complete();
  bool operator==(const Signature&) const = default;

  // A copy for another device and driver.
  Signature located(Device new_device, std::string new_driver) const;
  // A copy for calls that end with one more tensor, and run on that tensor's device.
  Signature following() const;
  // The driver that runs the plan. One that has no engine goes to the reference executor on every device.
  std::string actual_driver() const { return host ? std::string(kReferenceDriver) : driver; }
  // The sizes that a binding may have, such as "[1..8, 3, 224, 224]". An open size is "?".
  std::string describe_shape(const Binding& binding) const;

  // Throws InputError unless the call fits, and gives the symbols' values. Dtypes are checked first.
  SymbolValues check(std::span<const Argument> arguments, std::span<const std::int64_t> sizes) const;
  // Whether the guards hold.
  bool admits(const SymbolValues& values) const;

  // The profile that was tuned for sizes nearest to these, of those that take them. With padding it is the cheapest
  // bucket that holds them, or else the general profile.
  std::size_t profile_for(const SymbolValues& values) const;
  // The symbols' values at one of the optima.
  SymbolValues optimum(std::size_t index) const;
  // The profile for one of the optimal shapes, counted as in `Symbol::optimal`.
  std::size_t profile_of_optimum(std::size_t optimum) const { return optimum + (specialized ? 1 : 0); }
  // Whether the profile takes just one shape for each input.
  bool has_one_shape(std::size_t profile) const { return symbols.empty() || (specialized && profile > 0); }
  std::size_t optimum_count() const { return symbols.empty() ? 1 : symbols.front().optimal.size(); }
  std::size_t profile_count() const { return optimum_count() + (specialized ? 1 : 0); }

  Device device;
  // Whether calls end with one more tensor, whose device takes the place of `device`.
  bool follows = false;
  std::string driver;
  // Whether the plan has no engine, but a network for ONNX Runtime.
  bool host = false;
  // Engines that name the same lane share their lanes, and the scratch memory of each.
  std::string lane;
  bool cuda_graphs = true;
  bool cast_inputs = false;
  // Whether the first profile takes every size, and each optimum has a further one that takes nothing else.
  bool specialized = false;
  // Set if the profile of an optimum also serves smaller calls, whose tensors fill a corner of the engine's.
  std::optional<Padding> padding;
  std::vector<Symbol> symbols;
  // As the engine was built. An engine of version 1 has none, whatever its symbols.
  std::vector<Single> singles;
  std::vector<Binding> inputs;
  std::vector<Binding> outputs;
  // Symbols whose values the operator gets in `sizes`, in order.
  std::vector<std::string> passed;
  // Engine inputs that carry a symbol as their length, and whose elements are never read.
  std::vector<Binding> size_inputs;
  // Each must not be 0.
  std::vector<Size> guards;
  // What each of the engine's checks of values says when it fails.
  std::vector<std::string> checks;
  // The inputs that the program changes in place.
  std::vector<std::size_t> written;

  // The derived fields.
  std::vector<SymbolSource> sources;
  // Whether an output has a kOpenSize.
  bool open = false;
  // Whether the flag of the checks is also the last of `outputs`.
  bool gives_flag = false;
  // With padding, the cost and the index of each optimum, from the cheapest.
  std::vector<std::pair<std::int64_t, std::size_t>> buckets;
};

// Chooses among a module's programs: the index of the first signature whose shapes and guards take the call.
std::optional<std::size_t> first_accepting(std::span<const Signature* const> signatures,
                                           std::span<const Argument> arguments);

}  // namespace trtcore::runtime
