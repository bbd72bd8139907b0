#include "runtime/staged_graph.h"

namespace trtcore::runtime {

StagedGraph::StagedGraph(Stream stream, const std::vector<Region>& inputs, const Work& work)
    : graph_(cuda::capture(stream, [&] {
        inputs_ = capture_stages(inputs, stream);
        outputs_ = capture_stages(work(), stream);
      })) {}

// Until the first launch, each copies its region onto itself.
std::vector<StagedGraph::Stage> StagedGraph::capture_stages(const std::vector<Region>& regions, Stream stream) {
  std::vector<Stage> stages;
  stages.reserve(regions.size());
  for (const auto& [address, bytes] : regions) {
    const cuda::Copy copy{address, address, bytes};
    stages.push_back({copy, bytes > 0 ? cuda::capture_copy(copy, stream) : nullptr});
  }
  return stages;
}

void StagedGraph::redirect(Stage& stage, void* cuda::Copy::* end, void* address) {
  if (stage.node == nullptr || stage.copy.*end == address) return;
  cuda::Copy moved = stage.copy;
  moved.*end = address;
  cuda::redirect(graph_, stage.node, moved);
  stage.copy = moved;
}

}  // namespace trtcore::runtime
