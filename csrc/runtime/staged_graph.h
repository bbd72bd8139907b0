#pragma once

#include <functional>
#include <stdexcept>
#include <vector>

#include "runtime/cuda.h"

namespace trtcore::runtime {

// Device memory that recorded work reads or writes.
struct Region {
  void* address;
  std::size_t bytes;
};

// A CUDA graph that copies a call's inputs to fixed buffers, works on those, and copies the results out. Redirecting
// such a copy takes the host a tenth of the time of enqueuing one. One thread uses it at a time.
class StagedGraph {
 public:
  // Gives the regions of its results.
  using Work = std::function<std::vector<Region>()>;

  // Records what `work` puts on the stream.
  StagedGraph(Stream stream, const std::vector<Region>& inputs, const Work& work);

  // `address_of` gives the caller's address for each tensor. Earlier launches keep theirs.
  template <class Tensors, class AddressOf = std::identity>
  void launch(const Tensors& inputs, const Tensors& outputs, Stream stream, AddressOf address_of = {}) {
    if (inputs.size() != inputs_.size() || outputs.size() != outputs_.size()) {
      throw std::logic_error("a call does not fit its graph");
    }
    for (std::size_t at = 0; at < inputs.size(); ++at) {
      redirect(inputs_[at], &cuda::Copy::source, std::invoke(address_of, inputs[at]));
    }
    for (std::size_t at = 0; at < outputs.size(); ++at) {
      redirect(outputs_[at], &cuda::Copy::destination, std::invoke(address_of, outputs[at]));
    }
    cuda::launch(graph_, stream);
  }

 private:
  struct Stage {
    cuda::Copy copy;
    // Null if there is nothing to copy.
    cuda::Node node;
  };

  static std::vector<Stage> capture_stages(const std::vector<Region>& regions, Stream stream);
  void redirect(Stage& stage, void* cuda::Copy::* end, void* address);

  std::vector<Stage> inputs_;
  std::vector<Stage> outputs_;
  cuda::Handle graph_;
};

}  // namespace trtcore::runtime
