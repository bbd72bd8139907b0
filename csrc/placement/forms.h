// For each kind of heavy operator, when it can run outside TensorRT and how.
#pragma once

#include "placement/rewriter.h"

namespace trtcore::placement {

// `activation` is the node that alone reads the operator's result, if there is one.
struct Form {
  std::string_view kind;
  bool (*fits)(const graph::Graph& graph, const graph::Node& node);
  bool (*takes_activation)(const graph::Graph& graph, const graph::Node& node, const graph::Node& activation);
  // The terms that each element of the result sums.
  std::int64_t (*terms)(const graph::Graph& graph, const graph::Node& node);
  // With an activation, which the form takes, the node's result becomes the activation's.
  void (*write)(Rewriter& rewriter, const graph::Node& node, const graph::Node* activation);
  bool leaves_bias = false;
};

// Null if no form fits the node.
const Form* form_for(const graph::Graph& graph, const graph::Node& node);

// Whether the node is a product with quantised weights that trtcore's kernels take. Its rows may change in number.
bool is_product_of_quantized_weights(const graph::Graph& graph, const graph::Node& node);

// Keeps a node in an engine. A product takes its rows in the order in which they are stored, so that no transposition
// is left at a boundary.
void keep_in_engine(Rewriter& rewriter, const graph::Node& node);

}  // namespace trtcore::placement
