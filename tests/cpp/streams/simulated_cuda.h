// Stands in for runtime/cuda.cpp. Work on a stream runs late, and streams take turns at random, so that a missing wait
// gives a wrong result on a machine with no GPU.
#pragma once

#include <atomic>

#include "runtime/cuda.h"

namespace trtcore::runtime::cuda {

void submit(Stream stream, std::function<void()> kernel);
inline constexpr std::size_t kSimulatedBytes = std::size_t{1} << 34;
// What `free_bytes` gives.
std::atomic<std::size_t>& simulated_free_bytes();
// Whether this thread is inside `capture_without_overlap`.
bool& forbids_overlap();

}  // namespace trtcore::runtime::cuda
