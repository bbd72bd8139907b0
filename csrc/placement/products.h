// Products with a matrix of weights, outside TensorRT.
#pragma once

#include "placement/forms.h"

namespace trtcore::placement {

// Whether cuBLAS applies the activation.
bool is_epilogue(const graph::Graph& graph, const graph::Node& node, const graph::Node& activation);
// `rows` is dense, and `weight` has the shape (terms, columns).
int multiply(Rewriter& rewriter, int rows, int weight, int bias, const graph::Node* activation);
int transposed(Rewriter& rewriter, int matrix);

// Whether trtcore's kernel for half products takes the node, whose weights are a matrix of so many columns and terms.
bool fits_fused_kernel(const graph::Graph& graph, const graph::Node& node, std::int64_t columns, std::int64_t terms);
// `rows` and `residual` are dense, and `weight` has the shape (columns, terms).
int multiply_fused(Rewriter& rewriter, int rows, int weight, int bias, int residual, const graph::Node* activation);

bool is_quantized_layer(const graph::Node& node);
// Whether the node is a product with quantised weights that trtcore's kernels take. Its rows may change in number.
bool is_product_of_quantized_weights(const graph::Graph& graph, const graph::Node& node);

// Keeps a node in an engine. A product takes its rows in the order in which they are stored, so that no transposition
// is left at a boundary.
void keep_in_engine(Rewriter& rewriter, const graph::Node& node);

}  // namespace trtcore::placement
