#pragma once

#include "graph/graph.h"

namespace trtcore::graph {

// Folds each batch norm with constant statistics into the constant convolution that alone feeds it.
void fold_batch_norms(Graph& graph);

}  // namespace trtcore::graph
