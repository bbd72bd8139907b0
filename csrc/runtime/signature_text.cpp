// Reads and writes the text form of a signature.
#include <concepts>
#include <ostream>
#include <sstream>

#include "common/errors.h"
#include "common/size_reader.h"
#include "runtime/signature.h"

namespace trtcore::runtime {
namespace {

constexpr int kVersion = 3;
constexpr std::size_t kMostBytes = std::size_t{1} << 22;
constexpr int kMostAxes = 64;
// Saved files hold this word.
constexpr std::string_view kSizeInputKey = "ruler";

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
  } else if (key == "padded") {
    const auto slack = next<std::int64_t>(line);
    signature.padding = Padding{sizes.read(next<std::string>(line)), slack};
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
  } else if (key == kSizeInputKey) {
    signature.size_inputs.push_back(read_binding(line, sizes));
  } else if (key == "output") {
    signature.outputs.push_back(read_binding(line, sizes));
  } else {
    throw LoadError("the signature has the unknown entry '", key, "'");
  }
}

void write_word(std::string& out, std::string_view word) { out.append(" ").append(word); }

// Not through a stream, whose locale may group the digits.
void write_word(std::string& out, std::integral auto number) { write_word(out, std::to_string(number)); }

void write_line(std::string& out, std::string_view key, const auto&... words) {
  out.append("\n").append(key);
  (write_word(out, words), ...);
}

void write_device(std::string& out, const Signature& signature) {
  if (signature.follows) return write_line(out, "device", "follow");
  if (signature.device.type == Device::Type::Cpu) return write_line(out, "device", "cpu");
  write_line(out, "device", "cuda", signature.device.index);
}

void write_bindings(std::string& out, std::string_view key, const std::vector<Binding>& bindings) {
  for (const Binding& binding : bindings) {
    write_line(out, key, name(binding.dtype), binding.bound, binding.shape.size());
    for (const Size& size : binding.shape) write_word(out, size.str());
    write_word(out, binding.name);
  }
}

}  // namespace

Device Device::parse(const std::string& source) {
  std::istringstream line(source);
  std::string type;
  std::getline(line, type, ':');
  return read_device(type, line);
}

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
  signature.complete();
  return signature;
}

std::string Signature::str() const {
  std::string out = "trtcore " + std::to_string(kVersion);
  write_device(out, *this);
  if (!driver.empty()) write_line(out, "driver", driver);
  write_line(out, "cuda_graphs", cuda_graphs);
  write_line(out, "cast_inputs", cast_inputs);
  if (host) write_line(out, "host", true);
  if (specialized) write_line(out, "specialized", true);
  if (padding) write_line(out, "padded", padding->slack, padding->cost.str());
  for (const Symbol& symbol : symbols) {
    write_line(out, "symbol", symbol.name, symbol.range.low, symbol.range.high);
    for (const std::int64_t size : symbol.optimal) write_word(out, size);
  }
  for (const auto& [profile, symbol] : singles) write_line(out, "single", profile, symbol);
  for (const std::string& symbol : passed) write_line(out, "passed", symbol);
  for (const Size& guard : guards) write_line(out, "guard", guard.str());
  for (const std::string& message : checks) write_line(out, "check", message);
  for (const std::size_t input : written) write_line(out, "written", input);
  write_bindings(out, "input", inputs);
  write_bindings(out, kSizeInputKey, size_inputs);
  write_bindings(out, "output", outputs);
  if (!lane.empty()) write_line(out, "lane", lane);
  return out;
}

}  // namespace trtcore::runtime
