// What passes need to recognise a pattern of nodes.
#pragma once

#include <map>

#include "graph/graph.h"

namespace trtcore::graph {

inline constexpr std::string_view kAttention = "aten.scaled_dot_product_attention";

// The node that computes each value. Valid until a node is added or removed.
class Producers {
 public:
  explicit Producers(const Graph& graph) {
    for (const Node& node : graph.nodes) {
      for (const int output : node.outputs) nodes_[output] = &node;
    }
  }

  // Null for an input or a constant, and for another operator than `op` if that is given.
  const Node* of(int value, std::string_view op = {}) const {
    const auto found = nodes_.find(value);
    return found != nodes_.end() && (op.empty() || found->second->op == op) ? found->second : nullptr;
  }

 private:
  std::map<int, const Node*> nodes_;
};

inline bool is_integer(const Argument& argument, std::int64_t expected) {
  const auto* size = std::get_if<Size>(&argument.value);
  return size != nullptr && *size == expected;
}

inline bool is_integer(const Node& node, std::string_view name, std::int64_t expected) {
  return is_integer(*node.argument(name), expected);
}

}  // namespace trtcore::graph
