// What is certain about the integers that a graph computes. An index that is certain to be in range needs no check.
#pragma once

#include "graph/graph.h"

namespace trtcore::graph {

// Gives each integer value the range that follows from constants, sizes and the operators that made it.
void find_value_ranges(Graph& graph);

// Whether all elements lie between `low` and `high`, both included, in every call.
bool lies_within(const ValueRange& range, const Size& low, const Size& high, const SymbolRanges& symbols);

}  // namespace trtcore::graph
