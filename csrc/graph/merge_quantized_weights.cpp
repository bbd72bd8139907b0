#include <map>
#include <tuple>

#include "graph/quantization.h"

namespace trtcore::graph {
namespace {

using Siblings = std::vector<const Node*>;

class Merger {
 public:
  explicit Merger(Graph& graph) : graph_(graph) {}

  // The products that can be one, under each of them.
  std::map<const Node*, Siblings> groups() const {
    std::map<std::tuple<int, DType, std::int64_t, DType>, Siblings> alike;
    for (const Node& node : graph_.nodes) {
      if (node.op != kLinearOfQuantizedWeights) continue;
      const int bias = node.operand("bias");
      const Shape& scales = value(node, "scale").shape;
      if (bias != kNoValue && !(graph_.values[bias].constant && graph_.values[bias].shape == Shape{scales[0]}))
        continue;
      const DType bias_type = bias != kNoValue ? graph_.values[bias].dtype : DType::Other;
      alike[{node.operand("input"), value(node, "weight").dtype, scales[1].value(), bias_type}].push_back(&node);
    }
    std::map<const Node*, Siblings> found;
    for (const auto& [key, siblings] : alike) {
      for (const Node* node : siblings.size() > 1 ? siblings : Siblings{}) found[node] = siblings;
    }
    return found;
  }

  // Adds one product, and a slice of its result for each of the siblings.
  void merge(const Siblings& siblings, std::vector<Node>& nodes) {
    Node product = *siblings.front();
    for (const std::string_view name : {"weight", "scale", "bias"}) {
      if (product.operand(name) != kNoValue) product.set(name, {ValueRef{joined(siblings, name)}});
    }
    Value result = graph_.values[product.outputs.front()];
    result.shape.back() = value(product, "scale").shape[0];
    product.outputs = {graph_.add(result)};
    nodes.push_back(product);
    Size start = 0;
    for (const Node* each : siblings) {
      const Size end = start + value(*each, "scale").shape[0];
      const Argument whole{ValueRef{product.outputs.front()}};
      nodes.push_back({"aten.slice.Tensor",
                       {{"self", whole}, {"dim", {Size(-1)}}, {"start", {start}}, {"end", {end}}, {"step", {Size(1)}}},
                       each->outputs,
                       each->origin,
                       {}});
      start = end;
    }
  }

 private:
  const Value& value(const Node& node, std::string_view name) const { return graph_.values[node.operand(name)]; }

  // Layers that are called again use the same constant.
  int joined(const Siblings& siblings, std::string_view name) {
    std::vector<int> ids;
    for (const Node* each : siblings) ids.push_back(each->operand(name));
    if (const auto found = joined_.find(ids); found != joined_.end()) return found->second;
    Value whole = graph_.values[ids.front()];
    whole.shape.front() = 0;
    std::vector<Weights> parts;
    for (const int id : ids) {
      const Value& part = graph_.values[id];
      whole.shape.front() = whole.shape.front() + part.shape.front();
      if (part.constant) parts.push_back(*part.constant);
    }
    whole.constant = Weights::joined(parts);
    return joined_[ids] = graph_.add(whole);
  }

  Graph& graph_;
  std::map<std::vector<int>, int> joined_;
};

}  // namespace

void merge_quantized_weights(Graph& graph) {
  Merger merger(graph);
  const std::map<const Node*, Siblings> groups = merger.groups();
  if (groups.empty()) return;
  std::vector<Node> nodes;
  for (const Node& node : graph.nodes) {
    const auto group = groups.find(&node);
    if (group == groups.end()) {
      nodes.push_back(node);
    } else if (group->second.front() == &node) {
      merger.merge(group->second, nodes);
    }
  }
  graph.nodes = std::move(nodes);
}

}  // namespace trtcore::graph
