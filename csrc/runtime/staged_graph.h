#pragma once

#include <functional>
#include <vector>

#include "runtime/cuda.h"

namespace trtcore::runtime {

// A CUDA graph that copies a call's inputs to fixed buffers, works on those, and copies the results out. Redirecting
// such a copy takes the host a tenth of the time of enqueuing one. One thread uses it at a time.
class StagedGraph {
 public:
  using Copies = std::vector<cuda::Copy>;

  // Records the copies in, what `work` puts on the stream, and the copies out that it gives.
  StagedGraph(Stream stream, const Copies& inputs, const std::function<Copies()>& work);

  // Launches it with these copies in the place of those that were recorded. Earlier launches keep theirs.
  void launch(const Copies& inputs, const Copies& outputs, Stream stream);

 private:
  struct Stage {
    cuda::Copy copy;
    // Null if there is nothing to copy.
    cuda::Node node;
  };

  static std::vector<Stage> capture_stages(const Copies& copies, Stream stream);
  void redirect(std::vector<Stage>& stages, const Copies& copies);

  std::vector<Stage> inputs_;
  std::vector<Stage> outputs_;
  cuda::Handle graph_;
};

}  // namespace trtcore::runtime
