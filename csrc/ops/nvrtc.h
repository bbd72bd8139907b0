// Compiles kernels with the NVRTC that PyTorch brings, so that building trtcore needs no CUDA toolkit.
#pragma once

#include <string>

namespace trtcore::ops {

// The function `run` of CUDA source, for the current device. It is compiled once, and stays loaded.
void* compiled_kernel(const char* header, const std::string& source, int device);

}  // namespace trtcore::ops
