// Calibration sees only the paths that its inputs take. A mask's -1e9 is on none of them if the examples hide nothing.
#pragma once

#include <map>

#include "graph/graph.h"

namespace trtcore::graph {

// For each computed value into which some input could bring a constant above `limit`, that constant's magnitude.
// `peaks` are the magnitudes of constants, and those that calibration saw.
std::map<int, double> follow_large_constants(const Graph& graph, const std::map<int, double>& peaks, double limit);

// The magnitude of an argument that is a finite number and stands for elements, rather than for a size; else 0.
double magnitude(std::string_view name, const Argument& argument);

// The operator without its namespace and overload, such as "add".
std::string_view family(const Node& node);

}  // namespace trtcore::graph
