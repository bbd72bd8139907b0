#pragma once

#include <algorithm>
#include <functional>
#include <map>

#include "placement/arguments.h"
#include "placement/placement.h"
#include "placement/view.h"

namespace trtcore::placement {

inline Order channels_last(std::size_t rank = 4) {
  Order order = row_major(rank);
  std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return order;
}

// Rewrites a graph, node by node, as tasks for engines and for PyTorch. Only bases cross from one stage to another.
// Each stage makes again the views of them that it needs: an engine by their nodes, and PyTorch by strides.
class Rewriter {
 public:
  explicit Rewriter(graph::Graph graph);

  const graph::Value& value(int id) const { return graph_.values[id]; }
  Ints shape(int id) const { return values(value(id).shape); }
  int add(DType dtype, const Ints& shape) { return graph_.add({dtype, to_shape(shape), {}, {}}); }
  int constant(const Weights& weights, const Ints& shape) {
    return graph_.add({weights.dtype(), to_shape(shape), weights, {}});
  }
  View view(int id) const;
  // Whether the view has all of its base, in the order of storage.
  bool is_whole(const View& view) const;
  // Whether the base crosses in TensorRT's format for channels last.
  bool is_image(int base) const { return images_.contains(base); }
  // Labels the nodes that are added from now on.
  void set_origin(std::string origin) { origin_ = std::move(origin); }

  // --- In an engine ---

  void keep(graph::Node node);
  // The result has the type of `like`.
  int compute(std::string op, Arguments arguments, int like, const Ints& shape);
  int reshaped(int id, const Ints& shape);
  int permuted(int id, const Order& order);
  // An attention mask as a term to add, with four axes. PyTorch would make that for each layer, and this is made once.
  int as_bias(int mask, DType dtype);
  // Makes an existing value a reshape of another.
  void define(int id, int source);

  // --- In PyTorch. Each task takes operands, calls operators, and gives its results back. ---

  // The view must have strides.
  int read(const View& view);
  // The value with its axes in this order, and contiguous. An engine copies it if it is not stored so.
  int dense_operand(int id, const Order& order);
  // The value with its own strides if they are `acceptable`, else stored with its axes in this order.
  int strided_operand(int id, const Order& order, const std::function<bool(const Ints& strides)>& acceptable);
  int call(std::string op, Arguments arguments, int like, const Ints& shape);
  void call(graph::Node node);
  // Makes `result`, which PyTorch holds, the value `id` with its axes in this order.
  void give(int result, int id, const Order& order);
  void end_task();

  Placed finish();

 private:
  // Nodes that stay together, with the bases that they read and write.
  struct Task {
    bool engine = false;
    std::vector<graph::Node> nodes;
    std::vector<int> reads;
    std::vector<int> writes;
  };

  graph::Node node(std::string op, Arguments arguments, int result) const;
  void add_task(graph::Node node);
  int copy(int id, const Order& order);
  int port(int base);
  int output(int id);
  graph::Graph engine_stage(const std::vector<int>& tasks, const std::set<int>& crossing);
  std::vector<graph::Node> makers_of(int id);
  void supply(int id, graph::Graph& stage, std::set<int>& present);

  graph::Graph graph_;
  std::string origin_;
  std::vector<Task> tasks_;
  Task open_;
  // For each value that is no base, its view and the node that makes it.
  std::map<int, std::pair<View, graph::Node>> views_;
  // The bases that cross with their channels last, and those that PyTorch computes.
  std::set<int> images_;
  std::set<int> from_torch_;
  // The value in which each base crosses.
  std::map<int, int> ports_;
  std::map<std::pair<int, Order>, int> copies_;
  std::map<std::pair<int, DType>, int> biases_;
};

}  // namespace trtcore::placement
