// Stands in for runtime/cuda.cpp. Work on a stream runs late, and streams take turns at random, so that a missing wait
// gives a wrong result on a machine with no GPU.
#pragma once

#include "runtime/cuda.h"

namespace trtcore::runtime::cuda {

void submit(Stream stream, std::function<void()> kernel);

}  // namespace trtcore::runtime::cuda
