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

// Optimises and converts a graph in which no node is refused.
Converted to_network(graph::Graph graph, const net::Limits& limits);

}  // namespace trtcore::convert
