#pragma once

#include "graph/graph.h"

namespace trtcore::graph {

// Folds each batch norm with constant statistics into the constant convolution that alone feeds it.
void fold_batch_norms(Graph& graph);

// A node with the arguments self, of shape (batch, heads, length, size), and cos and sin, which broadcast to
// that, have one head, and repeat the first half of their last axis in the second.
inline constexpr std::string_view kRotaryEmbedding = "trtcore.rotary_embedding";
// Rewrites x * cos + cat(-second half of x, first half of x) * sin as one such node, where all that is certain.
void fuse_rotary_embeddings(Graph& graph);

}  // namespace trtcore::graph
