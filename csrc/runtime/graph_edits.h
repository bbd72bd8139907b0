// Changes a CUDA graph before it is instantiated. Both need a driver that records the kinds of edges.
#pragma once

#include <functional>

namespace trtcore::runtime::cuda {

// Makes each kernel that `work` adds to a graph under capture wait for the end of the one before it.
void add_without_overlap(void* graph, const std::function<void()>& work);
// cuDNN and cuBLAS clear a few counters before a kernel. In a graph, the kernel `clear` does that sooner than a memset.
void replace_small_memsets(void* graph, void* clear);

}  // namespace trtcore::runtime::cuda
