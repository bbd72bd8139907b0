// Reads the text form of a signature.
#include "runtime/signature.h"

#include <algorithm>
#include <ostream>
#include <sstream>

#include "common/errors.h"
#include "common/size_reader.h"
#include "runtime/driver.h"

namespace trtcore::runtime {
namespace {

constexpr int kVersion = 3;
constexpr std::size_t kMostBytes = std::size_t{1} << 22;
constexpr int kMostAxes = 64;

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
  if (symbol.range.low > symbol.range.high) throw LoadError("the size '", symbol.name, "' has an empty range");
  while (!line.eof()) symbol.optimal.push_back(next<std::int64_t>(line));
  return symbol;
}

Binding read_binding(std::istringstream& line, SizeReader& sizes) {
  Binding binding;
  binding.dtype = parse_dtype(next<std::string>(line));
  binding.bound = next<bool>(line);
  const int rank = next<int>(line);
  if (rank < 0 || rank > kMostAxes) throw LoadError("a tensor has ", rank, " axes, and may have up to ", kMostAxes);
  for (int axis = 0; axis < rank; ++axis) binding.shape.push_back(sizes.read(next<std::string>(line)));
  std::getline(line >> std::ws, binding.name);
  return binding;
}

void read_entry(Signature& signature, std::istringstream& line, SizeReader& sizes) {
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
  } else if (key == "specialized") {
    signature.specialized = next<bool>(line);
  } else if (key == "symbol") {
    signature.symbols.push_back(read_symbol(line));
  } else if (key == "lane") {
    signature.lane = next<std::string>(line);
  } else if (key == "single") {
    const auto profile = next<std::size_t>(line);
    signature.singles.emplace_back(profile, next<std::string>(line));
  } else if (key == "passed") {
    signature.passed.push_back(next<std::string>(line));
  } else if (key == "guard") {
    signature.guards.push_back(sizes.read(next<std::string>(line)));
  } else if (key == "check") {
    std::getline(line >> std::ws, signature.checks.emplace_back());
  } else if (key == "written") {
    signature.written.push_back(next<std::size_t>(line));
  } else if (key == "input") {
    signature.inputs.push_back(read_binding(line, sizes));
  } else if (key == "ruler") {
    signature.rulers.push_back(read_binding(line, sizes));
  } else if (key == "output") {
    signature.outputs.push_back(read_binding(line, sizes));
  } else {
    throw LoadError("the signature has the unknown entry '", key, "'");
  }
}

void require_declared(const Signature& signature) {
  std::set<std::string> used(signature.passed.begin(), signature.passed.end());
  for (const auto& [profile, symbol] : signature.singles) {
    if (profile >= signature.optimum_count()) throw LoadError("the signature has no profile ", profile);
    used.insert(symbol);
  }
  for (const Size& guard : signature.guards) used.merge(guard.symbols());
  for (const auto* bindings : {&signature.inputs, &signature.rulers, &signature.outputs}) {
    for (const Binding& binding : *bindings) {
      for (const Size& size : binding.shape) used.merge(size.symbols());
    }
  }
  for (const Symbol& symbol : signature.symbols) used.erase(symbol.name);
  if (!used.empty()) throw LoadError("the signature has no range for the size '", *used.begin(), "'");
}

void find_sources(Signature& signature) {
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
  if (signature.checks.empty() || signature.outputs.empty() || signature.outputs.back().name != kFlagName) return;
  const Binding& flag = signature.outputs.back();
  if (flag.dtype != DType::Int32 || !flag.shape.empty() || !flag.bound) throw LoadError("the flag has the wrong type");
  signature.gives_flag = true;
}

}  // namespace

std::ostream& operator<<(std::ostream& out, const Device& device) {
  return device.type == Device::Type::Cpu ? out << "cpu" : out << "cuda:" << device.index;
}

Signature Signature::parse(const std::string& source) {
  if (source.size() > kMostBytes) throw LoadError("the signature is longer than ", kMostBytes, " bytes");
  std::istringstream lines(source);
  std::string magic;
  int version = 0;
  if (!(lines >> magic >> version) || magic != "trtcore") throw LoadError("this is not a trtcore signature");
  if (version > kVersion) throw LoadError("the signature has version ", version, "; upgrade trtcore to run it");

  Signature signature;
  SizeReader sizes;
  for (std::string entry; std::getline(lines >> std::ws, entry);) {
    std::istringstream line(entry);
    read_entry(signature, line, sizes);
  }
  for (const Symbol& symbol : signature.symbols) {
    const std::size_t profiles = symbol.optimal.size();
    if (profiles == 0 || profiles != signature.optimum_count()) throw LoadError("the signature's profiles differ");
  }
  require_declared(signature);
  find_sources(signature);
  find_flag(signature);
  for (const std::size_t index : signature.written) {
    if (index >= signature.inputs.size()) throw LoadError("the signature has no input ", index);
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
