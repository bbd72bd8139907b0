#pragma once

#include <string>
#include <vector>

#include "convert/op.h"

namespace trtcore::convert {

// Every converter.
const Registry& registry();

// For each node, why it cannot go into an engine, or "" if it can. Found by converting the node alone.
std::vector<std::string> refusals(const graph::Graph& graph, const net::Limits& limits);

// Whether an engine takes or returns the value. One that is empty in every call is left out.
bool is_bound(const graph::Value& value);

// A network with the messages of its checks. If there are any, its last output is their flag.
struct Converted : net::Network {
  std::vector<std::string> checks;
};

// The graph in the forms and types that TensorRT is given. No node of it may be refused.
graph::Graph optimized(graph::Graph graph, const net::Limits& limits);

// Converts such a graph. `exact_shapes` are the symbols' values in the profiles that will take a single shape.
Converted to_network(const graph::Graph& graph, const net::Limits& limits, std::vector<SymbolValues> exact_shapes = {});

}  // namespace trtcore::convert
