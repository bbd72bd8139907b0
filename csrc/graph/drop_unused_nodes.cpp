#include <algorithm>
#include <ranges>

#include "graph/passes.h"

namespace trtcore::graph {

void drop_unused_nodes(Graph& graph) {
  std::vector<int> uses = graph.use_counts();
  const auto is_unused = [&](const Node& node) {
    return !node.outputs.empty() && std::ranges::all_of(node.outputs, [&](int id) { return uses[id] == 0; });
  };
  for (const Node& node : std::views::reverse(graph.nodes)) {
    if (!is_unused(node)) continue;
    for (const int id : node.inputs()) --uses[id];
  }
  std::erase_if(graph.nodes, is_unused);
}

}  // namespace trtcore::graph
