#pragma once

#include <sstream>
#include <stdexcept>
#include <string>
#include <string_view>

namespace trtcore {

// Streams every part into one string.
template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream out;
  (out << ... << parts);
  return out.str();
}

// An error whose message starts with "[trtcore.Kind] ", since exception types do not survive the dispatcher.
class Error : public std::runtime_error {
 public:
  Error(std::string_view kind, const std::string& message)
      : std::runtime_error(text("[trtcore.", kind, "] ", message)), message_(message) {}

  // The message without its tag.
  std::string message() const { return message_.what(); }
  // An error that came through Python has lost its class, and kept its kind.
  bool is(std::string_view kind) const { return std::string_view(what()).starts_with(Error(kind, "").what()); }

 private:
  std::runtime_error message_;  // copies without throwing, as an exception must
};

// A call that does not match what was compiled.
struct InputError : Error {
  template <class... Parts>
  explicit InputError(const Parts&... parts) : Error("InputError", text(parts...)) {}
};

// Something that no engine can express. The partitioner turns it into a fallback.
struct Unsupported : Error {
  template <class... Parts>
  explicit Unsupported(const Parts&... parts) : Error("UnsupportedError", text(parts...)) {}
};

// A plan or signature that cannot be read, or cannot run on this machine.
struct LoadError : Error {
  template <class... Parts>
  explicit LoadError(const Parts&... parts) : Error("LoadError", text(parts...)) {}
};

// A failure of CUDA or TensorRT during a call.
struct ExecutionError : Error {
  template <class... Parts>
  explicit ExecutionError(const Parts&... parts) : Error("Error", text(parts...)) {}
};

// Throws Unsupported with the reason unless the condition holds.
template <class... Parts>
void require(bool condition, const Parts&... reason) {
  if (!condition) throw Unsupported(reason...);
}

}  // namespace trtcore
