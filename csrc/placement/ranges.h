// Placement in a graph whose shapes change. Only products with quantised weights can be placed there, since their
// operator takes any shape and needs no choice of layout.
#pragma once

#include "placement/placement.h"

namespace trtcore::placement {

std::vector<Candidate> candidates_over_range(const graph::Graph& graph);
Placed place_over_range(const graph::Graph& graph, const std::set<std::string>& keys);
// The candidate's node alone, at the smallest sizes of the range. An engine and PyTorch can both run it.
graph::Graph trial_over_range(const graph::Graph& graph, const Candidate& candidate);

}  // namespace trtcore::placement
