// Calls the CUDA driver with no header or library of it at build time.
#pragma once

#include <dlfcn.h>

#include <array>

#include "common/errors.h"

namespace trtcore::runtime::cuda {

inline constexpr int kOutOfMemory = 2;
inline constexpr int kNotInitialized = 3;

inline void* find(const char* name) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  void* const symbol = library != nullptr ? dlsym(library, name) : nullptr;
  if (symbol == nullptr) throw LoadError("this engine needs an NVIDIA GPU and its driver, but libcuda lacks ", name);
  return symbol;
}

// A driver function. Calling it checks the status; `unchecked` is for destructors.
template <class... Parameters>
struct Function {
  explicit Function(const char* symbol)
      : name(symbol), unchecked(reinterpret_cast<int (*)(Parameters...)>(find(symbol))) {}

  void operator()(Parameters... arguments) const {
    const int status = unchecked(arguments...);
    if (status == 0) return;
    const char* reason = "unknown error";
    Function<int, const char**>("cuGetErrorString").unchecked(status, &reason);
    const char* hint = status == kNotInitialized ? ". A forked process cannot use CUDA; start it with 'spawn'" : "";
    throw Error(status == kOutOfMemory ? "OutOfMemoryError" : "Error", text(name, " failed: ", reason, hint));
  }

  const char* name;
  int (*unchecked)(Parameters...);
};

// CUDA_KERNEL_NODE_PARAMS_v1.
struct KernelCall {
  void* function;
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void** arguments;
  void** extra;
};

}  // namespace trtcore::runtime::cuda
