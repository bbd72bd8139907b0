#pragma once

#include "graph/graph.h"

namespace trtcore::graph {

// Folds each batch norm with constant statistics into the constant convolution that alone feeds it.
void fold_batch_norms(Graph& graph);

// Rewrites a GELU that the model spells out, in any way, as the operator. TensorRT then fuses it into a product.
void recognise_gelu(Graph& graph);

// Removes the nodes whose results nothing reads.
void drop_unused_nodes(Graph& graph);

// A node with the arguments self, of shape (batch, heads, length, size), and cos and sin, which broadcast to
// that, have one head, and repeat the first half of their last axis in the second.
inline constexpr std::string_view kRotaryEmbedding = "trtcore.rotary_embedding";
// Rewrites x * cos + cat(-second half of x, first half of x) * sin as one such node, where all that is certain.
void fuse_rotary_embeddings(Graph& graph);

// Takes from attention a mask that is known to hide nothing, or just the future. Its kernels are faster without one.
// A mask whose rows are all equal is cut to one.
void drop_needless_masks(Graph& graph);

// A node with the argument self, of shape (batch, length, 3 * heads * size). Its results are the three thirds of the
// last axis, each as (batch, heads, length, size).
inline constexpr std::string_view kSplitHeads = "trtcore.split_heads";
// Gives an attention's queries, keys and values one product and one such node. TensorRT then moves them in one kernel.
void merge_projections(Graph& graph);

// Where a gather expands constant indices, makes it a lookup along one flattened axis, whose table also does a
// transposition that follows. TensorRT's gather of elements is three times slower.
void flatten_shared_lookups(Graph& graph);

// Nodes with the argument self, an image. The first reads an engine's input, and the second gives an output, whose
// channels are last in memory although its shape does not say so.
inline constexpr std::string_view kFromChannelsLast = "trtcore.from_channels_last";
inline constexpr std::string_view kToChannelsLast = "trtcore.to_channels_last";

}  // namespace trtcore::graph
