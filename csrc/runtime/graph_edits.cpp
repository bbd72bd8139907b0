#include "runtime/graph_edits.h"

#include <set>
#include <vector>

#include "runtime/cuda.h"
#include "runtime/cuda_function.h"
#include "runtime/kernels.h"

namespace trtcore::runtime::cuda {
namespace {

constexpr int kMemsetNode = 2;

// CUDA_MEMSET_NODE_PARAMS.
struct Memset {
  std::uintptr_t destination;
  std::size_t pitch;
  unsigned value;
  unsigned item_bytes;
  std::size_t width;
  std::size_t height;
};

// CUgraphEdgeData. It is zero if the second node waits for the end of the first.
using EdgeData = std::uint64_t;

struct Edges {
  explicit Edges(void* graph) {
    static const Function<void*, Node*, Node*, EdgeData*, std::size_t*> get{"cuGraphGetEdges_v2"};
    std::size_t count = 0;
    get(graph, nullptr, nullptr, nullptr, &count);
    from.resize(count);
    to.resize(count);
    data.resize(count);
    if (count > 0) get(graph, from.data(), to.data(), data.data(), &count);
  }

  std::vector<Node> from;
  std::vector<Node> to;
  std::vector<EdgeData> data;
};

using EdgeChange = Function<void*, const Node*, const Node*, const EdgeData*, std::size_t>;

void join(void* graph, Node from, Node to) {
  static const EdgeChange add{"cuGraphAddDependencies_v2"};
  add(graph, &from, &to, nullptr, 1);
}

void replace_by_kernel(void* graph, Node memset, void* clear) {
  static const Function<Node, Memset*> describe{"cuGraphMemsetNodeGetParams"};
  static const Function<Node> destroy{"cuGraphDestroyNode"};
  static const Function<Node*, void*, const Node*, std::size_t, const KernelCall*> add{"cuGraphAddKernelNode"};
  constexpr std::size_t kMostBytes = 1 << 16;
  Memset given{};
  describe(memset, &given);
  std::size_t bytes = given.width * given.item_bytes;
  if (given.value != 0 || given.height != 1 || bytes > kMostBytes) return;
  const Edges edges(graph);
  // A graph that allocates memory keeps all its nodes.
  if (destroy.unchecked(memset) != 0) return;
  std::array<void*, 2> arguments{&given.destination, &bytes};
  const auto blocks = static_cast<unsigned>((bytes / kCopyThreadsPerBlock) + 1);
  const KernelCall call{clear, {blocks, 1, 1}, {kCopyThreadsPerBlock, 1, 1}, 0, arguments.data(), nullptr};
  Node kernel = nullptr;
  add(&kernel, graph, nullptr, 0, &call);
  for (std::size_t at = 0; at < edges.data.size(); ++at) {
    if (edges.to[at] == memset) join(graph, edges.from[at], kernel);
    if (edges.from[at] == memset) join(graph, kernel, edges.to[at]);
  }
}

}  // namespace

void add_without_overlap(void* graph, const std::function<void()>& work) {
  static const EdgeChange remove{"cuGraphRemoveDependencies_v2"};
  const Edges before(graph);
  const std::set<Node> earlier(before.to.begin(), before.to.end());
  work();
  const Edges edges(graph);
  for (std::size_t at = 0; at < edges.data.size(); ++at) {
    if (edges.data[at] == 0 || earlier.contains(edges.to[at])) continue;
    remove(graph, &edges.from[at], &edges.to[at], &edges.data[at], 1);
    join(graph, edges.from[at], edges.to[at]);
  }
}

void replace_small_memsets(void* graph, void* clear) {
  static const Function<void*, Node*, std::size_t*> list{"cuGraphGetNodes"};
  static const Function<Node, int*> kind_of{"cuGraphNodeGetType"};
  std::size_t count = 0;
  list(graph, nullptr, &count);
  std::vector<Node> nodes(count);
  if (count > 0) list(graph, nodes.data(), &count);
  for (Node node : nodes) {
    int kind = 0;
    kind_of(node, &kind);
    if (kind == kMemsetNode) replace_by_kernel(graph, node, clear);
  }
}

}  // namespace trtcore::runtime::cuda
