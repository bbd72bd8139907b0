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
  // Whether it takes a residual sum too. It is tried only with one, or with an activation that cuBLAS is slow at.
  bool fuses = false;
};

std::vector<const Form*> forms_for(const graph::Graph& graph, const graph::Node& node);

// The forms of each family. PyTorch's kernels come before trtcore's.
std::vector<Form> attention_forms();
std::vector<Form> product_forms();
std::vector<Form> convolution_forms();
std::vector<Form> image_forms();
std::vector<Form> recurrent_forms();

Ints shape_of(const graph::Graph& graph, const graph::Node& node, std::string_view name);
// The product of the sizes from number `first` on.
std::int64_t product_of(const Ints& sizes, std::ptrdiff_t first = 0);
// Also true of None.
bool is_constant(const graph::Graph& graph, int id);
// For a form that takes no activation.
bool never(const graph::Graph& graph, const graph::Node& node, const graph::Node& activation);
// Whether trtcore's kernels for convolutions, norms and half products apply the activation.
bool has_kernel_activation(const graph::Graph& graph, const graph::Node& node, const graph::Node& activation);
// A constant argument as trtcore's kernels take it, or None.
int as_floats(Rewriter& rewriter, int id, const Order& order);
// The name by which trtcore's kernels know an activation, or "".
std::string activation_name(const graph::Node* node);

}  // namespace trtcore::placement
