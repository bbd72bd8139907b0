#include <algorithm>
#include <ranges>
#include <set>

#include "graph/passes.h"
#include "graph/patterns.h"

namespace trtcore::graph {
namespace {

Shape stack_of(const Shape& matrices) { return {matrices.begin(), matrices.end() - 2}; }

// Whether broadcasting or repeating the first stack into the second gives whole copies of it, one after another.
bool tiles(const Shape& part, const Shape& whole) {
  const auto first = std::ranges::find_if(part, [](const Size& size) { return size != 1; });
  return first == part.end() || std::equal(first + 1, part.end(), whole.end() - (part.end() - first - 1));
}

bool swaps_last_axes(const Node& node) {
  if (node.op != "aten.permute") return false;
  const auto& order = std::get<Argument::List>(node.argument("dims")->value);
  const auto rank = std::ssize(order);
  return std::ranges::all_of(std::views::iota(std::ptrdiff_t{0}, rank), [&](std::ptrdiff_t at) {
    const auto axis = at < rank - 2 ? at : 2 * rank - 3 - at;
    return is_integer(order[at], axis) || is_integer(order[at], axis - rank);
  });
}

// The scores of attention, before and after its softmax. TensorRT has one kernel for them and their two products.
std::set<int> attention_scores(const Graph& graph) {
  std::set<int> found;
  const auto spread = [&](const Node& node, const std::vector<int>& from, const std::vector<int>& to) {
    for (const int scores : from) {
      if (node.op != "aten._softmax" && !found.contains(scores)) continue;
      for (const int id : to) {
        if (volume(graph.values[id].shape) == volume(graph.values[scores].shape)) found.insert(id);
      }
    }
  };
  const auto passes_on = [](const Node& node) { return node.op != "aten.bmm" && node.op != "aten.matmul"; };
  for (const Node& node : graph.nodes | std::views::filter(passes_on)) spread(node, node.inputs(), node.outputs);
  for (const Node& node : graph.nodes | std::views::reverse | std::views::filter(passes_on)) {
    spread(node, node.outputs, node.inputs());
  }
  return found;
}

class Stacker {
 public:
  explicit Stacker(Graph& graph) : graph_(graph), producers_(graph), scores_(attention_scores(graph)) {}

  // The nodes that replace this one; none if it stays.
  std::vector<Node> stacked(const Node& product) {
    if (product.op != "aten.bmm" && product.op != "aten.matmul") return {};
    const int left = product.operand("self");
    const int right = product.operand(product.op == "aten.bmm" ? "mat2" : "other");
    const int result = product.outputs.front();
    if (!is_stack(left) || !is_stack(right) || scores_.contains(left) || scores_.contains(result)) return {};
    const Shape stack = stack_of(shape(result));
    if (stack_of(shape(left)) != stack || !tiles(stack_of(shape(right)), stack)) return {};
    const auto [constant, is_transposed] = origin_of(right);
    if (constant == kNoValue || volume(stack_of(shape(constant))) == volume(stack)) return {};

    Value matrices = graph_.values[constant];
    const Size count = volume(stack_of(matrices.shape));
    const Size copies = floor_div(volume(stack), count);
    const Size rows = shape(left).end()[-2];
    const Size terms = shape(left).back();
    const Size columns = shape(result).back();
    matrices.shape = {count, matrices.shape.end()[-2], matrices.shape.back()};

    std::vector<Node> nodes;
    const auto call = [&](const char* op, int self, const Shape& sizes, decltype(Node::arguments) arguments = {}) {
      arguments.emplace(arguments.begin(), "self", Argument{ValueRef{self}});
      const int output = graph_.add({graph_.values[self].dtype, sizes, {}, {}});
      nodes.push_back({op, std::move(arguments), {output}, product.origin, {}});
      return output;
    };
    const auto swapped = [&](int id, int axis) {
      Shape sizes = shape(id);
      Argument::List order;
      for (int at = 0; at < std::ssize(sizes); ++at) order.push_back({Size(at)});
      std::swap(sizes[axis], sizes[axis + 1]);
      std::swap(order[axis], order[axis + 1]);
      return call("aten.permute", id, sizes, {{"dims", {order}}});
    };
    const int stored = graph_.add(matrices);
    const Argument weights{ValueRef{is_transposed ? swapped(stored, 1) : stored}};
    const int gathered = swapped(call("aten.view", left, {copies, count, rows, terms}), 0);
    const int tall = call("aten.view", gathered, {count, copies * rows, terms});
    const int products = call("aten.bmm", tall, {count, copies * rows, columns}, {{"mat2", weights}});
    call("aten.view", swapped(call("aten.view", products, {count, copies, rows, columns}), 0), shape(result));
    nodes.back().outputs = {result};
    return nodes;
  }

 private:
  Shape shape(int id) const { return graph_.values[id].shape; }

  bool is_stack(int id) const {
    const Shape sizes = shape(id);
    return sizes.size() > 2 && known(sizes) && volume(sizes) != 0 && volume(stack_of(sizes)) != 1;
  }

  // The constant whose matrices the value holds, all of them in order and then again, and whether it transposes them.
  std::pair<int, bool> origin_of(int id) const {
    bool is_transposed = false;
    while (!graph_.values[id].constant) {
      const Node* node = producers_.of(id);
      const int source = node != nullptr ? node->operand("self") : kNoValue;
      if (source == kNoValue || shape(source).size() < 2) return {kNoValue, false};
      const Shape from = shape(source);
      const Shape to = shape(id);
      const bool copies = node->op == "aten.repeat" || node->op == "aten.expand";
      const bool keeps = is_reshape(*node) || (copies && tiles(stack_of(from), stack_of(to)));
      if (swaps_last_axes(*node)) {
        is_transposed = !is_transposed;
      } else if (!keeps || !std::equal(from.end() - 2, from.end(), to.end() - 2)) {
        return {kNoValue, false};
      }
      id = source;
    }
    return {id, is_transposed};
  }

  Graph& graph_;
  Producers producers_;
  std::set<int> scores_;
};

}  // namespace

void stack_shared_products(Graph& graph) {
  Stacker stacker(graph);
  std::vector<Node> nodes;
  for (const Node& node : graph.nodes) {
    const std::vector<Node> replacement = stacker.stacked(node);
    if (replacement.empty()) nodes.push_back(node);
    nodes.insert(nodes.end(), replacement.begin(), replacement.end());
  }
  if (nodes.size() == graph.nodes.size()) return;
  graph.nodes = std::move(nodes);
  drop_unused_nodes(graph);
}

}  // namespace trtcore::graph
