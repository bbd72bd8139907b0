// Reads the text form of a signature.
#include "runtime/signature.h"

#include <algorithm>
#include <ostream>
#include <sstream>

#include "common/errors.h"
#include "runtime/driver.h"

namespace trtcore::runtime {
namespace {

constexpr int kVersion = 1;

template <class T>
T next(std::istringstream& line) {
  T value{};
  if (!(line >> value)) throw LoadError("the signature has a malformed line: ", line.str());
  return value;
}

Device read_device(const std::string& type, std::istringstream& line) {
  if (type == "cpu") return {};
  if (type == "cuda") return {Device::Type::Cuda, next<int>(line)};
  throw LoadError("the signature names the unknown device '", type, "'");
}

Symbol read_symbol(std::istringstream& line) {
  Symbol symbol{next<std::string>(line), {next<std::int64_t>(line), next<std::int64_t>(line)}, {}};
  while (!line.eof()) symbol.optimal.push_back(next<std::int64_t>(line));
  return symbol;
}

Binding read_binding(std::istringstream& line) {
  Binding binding;
  binding.dtype = parse_dtype(next<std::string>(line));
  binding.bound = next<bool>(line);
  for (int rank = next<int>(line); rank > 0; --rank) binding.shape.push_back(Size::parse(next<std::string>(line)));
  std::getline(line >> std::ws, binding.name);
  return binding;
}

void read_entry(Signature& signature, std::istringstream& line) {
  const auto key = next<std::string>(line);
  if (key == "device") {
    const auto type = next<std::string>(line);
    signature.follows = type == "follow";
    if (!signature.follows) signature.device = read_device(type, line);
  } else if (key == "driver") {
    signature.driver = next<std::string>(line);
  } else if (key == "host") {
    signature.host = next<bool>(line);
  } else if (key == "cuda_graphs") {
    signature.cuda_graphs = next<bool>(line);
  } else if (key == "cast_inputs") {
    signature.cast_inputs = next<bool>(line);
  } else if (key == "symbol") {
    signature.symbols.push_back(read_symbol(line));
  } else if (key == "passed") {
    signature.passed.push_back(next<std::string>(line));
  } else if (key == "guard") {
    signature.guards.push_back(Size::parse(next<std::string>(line)));
  } else if (key == "input") {
    signature.inputs.push_back(read_binding(line));
  } else if (key == "ruler") {
    signature.rulers.push_back(read_binding(line));
  } else if (key == "output") {
    signature.outputs.push_back(read_binding(line));
  } else {
    throw LoadError("the signature has the unknown entry '", key, "'");
  }
}

void find_source(Signature& signature, std::size_t symbol) {
  const std::string& name = signature.symbols[symbol].name;
  if (std::ranges::find(signature.passed, name) != signature.passed.end()) return;
  for (std::size_t input = 0; input < signature.inputs.size(); ++input) {
    const Shape& shape = signature.inputs[input].shape;
    for (std::size_t axis = 0; axis < shape.size(); ++axis) {
      const Size& size = shape[axis];
      if (size.terms().size() != 1) continue;
      const std::int64_t scale = size.terms().front().coefficient;
      if (size != Size::symbol(name) * scale + size.offset()) continue;
      signature.sources.push_back({symbol, input, axis, scale, size.offset()});
      return;
    }
  }
  throw LoadError("no input of the signature gives the size '", name, "'");
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Device& device) {
  return device.type == Device::Type::Cpu ? out << "cpu" : out << "cuda:" << device.index;
}

Signature Signature::parse(const std::string& source) {
  std::istringstream lines(source);
  std::string magic;
  int version = 0;
  if (!(lines >> magic >> version) || magic != "trtcore") throw LoadError("this is not a trtcore signature");
  if (version > kVersion) throw LoadError("the signature has version ", version, "; upgrade trtcore to run it");

  Signature signature;
  for (std::string entry; std::getline(lines >> std::ws, entry);) {
    std::istringstream line(entry);
    read_entry(signature, line);
  }
  for (std::size_t symbol = 0; symbol < signature.symbols.size(); ++symbol) {
    const std::size_t profiles = signature.symbols[symbol].optimal.size();
    if (profiles == 0 || profiles != signature.profile_count()) throw LoadError("the signature's profiles differ");
    find_source(signature, symbol);
  }
  if (signature.host) signature.driver = kReferenceDriver;
  signature.open = std::ranges::any_of(signature.outputs, [](const Binding& output) {
    return std::ranges::find(output.shape, Size(kOpenSize)) != output.shape.end();
  });
  if (signature.open && !std::ranges::all_of(signature.outputs, &Binding::bound)) {
    throw LoadError("the signature has open sizes beside an output that the engine lacks");
  }
  return signature;
}

}  // namespace trtcore::runtime
