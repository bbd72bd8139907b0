#include "runtime/staged_graph.h"

#include <stdexcept>

namespace trtcore::runtime {

StagedGraph::StagedGraph(Stream stream, const Copies& inputs, const std::function<Copies()>& work)
    : graph_(cuda::capture(stream, [&] {
        inputs_ = capture_stages(inputs, stream);
        outputs_ = capture_stages(work(), stream);
      })) {}

void StagedGraph::launch(const Copies& inputs, const Copies& outputs, Stream stream) {
  redirect(inputs_, inputs);
  redirect(outputs_, outputs);
  cuda::launch(graph_, stream);
}

std::vector<StagedGraph::Stage> StagedGraph::capture_stages(const Copies& copies, Stream stream) {
  std::vector<Stage> stages;
  stages.reserve(copies.size());
  for (const cuda::Copy& copy : copies) {
    stages.push_back({copy, copy.bytes() > 0 ? cuda::capture_copy(copy, stream) : nullptr});
  }
  return stages;
}

void StagedGraph::redirect(std::vector<Stage>& stages, const Copies& copies) {
  if (copies.size() != stages.size()) throw std::logic_error("a call does not fit its graph");
  for (std::size_t at = 0; at < stages.size(); ++at) {
    auto& [copy, node] = stages[at];
    if (copy == copies[at] || (node == nullptr && copies[at].bytes() == 0)) continue;
    if (node == nullptr) throw std::logic_error("a tensor was empty when its graph was recorded");
    cuda::redirect(graph_, node, copies[at]);
    copy = copies[at];
  }
}

}  // namespace trtcore::runtime
