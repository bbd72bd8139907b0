#include "ops/nvrtc.h"

#include <dlfcn.h>

#include <array>
#include <climits>
#include <map>
#include <memory>
#include <mutex>

#include "common/errors.h"
#include "runtime/cuda.h"

namespace trtcore::ops {
namespace {

// PyTorch reaches NVRTC through a library beside its own, in whose dependencies a symbol is looked for too.
void* open_nvrtc() {
  void* const torch = dlopen("libtorch_cuda.so", RTLD_NOW | RTLD_NOLOAD);
  std::array<char, PATH_MAX> folder{};
  if (torch == nullptr || dlinfo(torch, RTLD_DI_ORIGIN, folder.data()) != 0) return nullptr;
  return dlopen(text(folder.data(), "/libcaffe2_nvrtc.so").c_str(), RTLD_NOW);
}

template <class... Arguments>
int nvrtc(const char* name, Arguments... arguments) {
  static void* const library = open_nvrtc();
  void* const function = library != nullptr ? dlsym(library, name) : nullptr;
  if (function == nullptr) throw LoadError("this module needs NVRTC, which this build of PyTorch lacks");
  return reinterpret_cast<int (*)(Arguments...)>(function)(arguments...);
}

// `part` is "CUBIN" or "ProgramLog".
std::string fetch(void* program, const std::string& part) {
  std::size_t size = 0;
  nvrtc(text("nvrtcGet", part, "Size").c_str(), program, &size);
  std::string bytes(size, '\0');
  nvrtc(text("nvrtcGet", part).c_str(), program, bytes.data());
  return bytes;
}

std::string compile(const std::string& source, int capability) {
  void* created = nullptr;
  nvrtc("nvrtcCreateProgram", &created, source.c_str(), "trtcore.cu", 0, nullptr, nullptr);
  const std::shared_ptr<void> program(created, [](void* owned) { nvrtc("nvrtcDestroyProgram", &owned); });
  // The suffix adds the instructions that only Hopper has.
  const std::string target = text("--gpu-architecture=sm_", capability, capability == 90 ? "a" : "");
  const std::array options{target.c_str(), "--std=c++17", "--device-as-default-execution-space"};
  if (nvrtc("nvrtcCompileProgram", created, static_cast<int>(options.size()), options.data()) != 0) {
    throw LoadError("NVRTC did not compile one of trtcore's kernels: ", fetch(created, "ProgramLog"));
  }
  return fetch(created, "CUBIN");
}

}  // namespace

void* compiled_kernel(const char* header, const std::string& source, int device) {
  struct Entry {
    std::mutex mutex;
    void* kernel = nullptr;
  };
  static std::mutex mutex;
  static auto* const entries = new std::map<std::pair<std::string, int>, Entry>;
  // Different kernels compile side by side.
  Entry& entry = [&]() -> Entry& {
    const std::scoped_lock lock(mutex);
    return (*entries)[{source, device}];
  }();
  const std::scoped_lock lock(entry.mutex);
  if (entry.kernel == nullptr) {
    entry.kernel =
        runtime::cuda::load_kernel(compile(header + source, runtime::cuda::capability(device)).data(), "run");
  }
  return entry.kernel;
}

}  // namespace trtcore::ops
