// The form of recurrent layers.
#include <algorithm>

#include "common/kernel_limits.h"
#include "placement/forms.h"

namespace trtcore::placement {
namespace {

using graph::Graph;
using graph::kNoValue;
using graph::Node;

bool is_recurrent(const Graph& graph, const Node& node) {
  const bool is_layer = node.op == "aten.lstm.input" || node.op == "aten.gru.input" ||
                        node.op == "aten.rnn_tanh.input" || node.op == "aten.rnn_relu.input";
  return is_layer && std::ranges::all_of(operands(node, "params"), [&](int id) { return is_constant(graph, id); });
}

// cuDNN would copy the parameters in every call unless they lie in one buffer, with the matrices before the biases.
std::vector<int> in_one_buffer(Rewriter& rewriter, std::vector<int> parameters) {
  Order order = row_major(parameters.size());
  std::ranges::stable_partition(order, [&](int at) { return rewriter.shape(parameters[at]).size() == 2; });
  std::vector<Weights> parts;
  for (const int at : order) parts.push_back(rewriter.value(parameters[at]).constant.value_or(Weights::owning({})));
  const Weights joined = Weights::joined(parts);
  const int buffer = rewriter.constant(joined, {joined.count()});
  std::int64_t start = 0;
  for (const int at : order) {
    const Ints shape = rewriter.shape(parameters[at]);
    parameters[at] = rewriter.read({buffer, start, View::whole(buffer, shape, row_major(shape.size())).axes});
    start += volume(to_shape(shape)).value();
  }
  return parameters;
}

// An LSTM that projects its state has cells of another size.
bool fits_recurrence_kernel(const Graph& graph, const Node& node) {
  if (!is_recurrent(graph, node) || node.op.starts_with("aten.rnn")) return false;
  const Ints input = shape_of(graph, node, "input");
  const graph::Value& states = graph.values[node.outputs[1]];
  return states.shape == graph.values[node.outputs.back()].shape &&
         has_recurrence_kernel(states.dtype, input[0] * input[1], states.shape.back().value());
}

// cuDNN stores the steps first, and trtcore's kernel keeps the order of its input.
template <bool kIsOwn>
void write_recurrent(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  const Order order = flag(node, "batch_first") && !kIsOwn ? Order{1, 0, 2} : row_major(3);
  const auto state = [&](int id) { return rewriter.dense_operand(id, row_major(3)); };
  Node call = node;
  call.set("input", ref(rewriter.strided_operand(node.operand("input"), order, [](const Ints&) { return true; })));
  if (node.operand("hx") != kNoValue) {
    call.set("hx", ref(state(node.operand("hx"))));
  } else {
    std::vector<int> states = operands(node, "hx");
    std::ranges::transform(states, states.begin(), state);
    call.set("hx", refs(states));
  }
  call.set("params", refs(in_one_buffer(rewriter, operands(node, "params"))));
  call.set("train", {false});
  if (kIsOwn) {
    call.op = node.op == "aten.lstm.input" ? "trtcore.lstm" : "trtcore.gru";
    std::erase_if(call.arguments, [](const auto& each) { return each.first == "dropout" || each.first == "train"; });
  }
  for (int& id : call.outputs) id = rewriter.add(rewriter.value(id).dtype, rewriter.shape(id));
  rewriter.call(call);
  const int steps = call.outputs.front();
  const Ints shape = permuted(rewriter.shape(steps), order);
  const int moved = rewriter.call("aten.permute", {{"self", ref(steps)}, {"dims", list(order)}}, steps, shape);
  rewriter.give(moved, node.outputs.front(), order);
  for (std::size_t at = 1; at < node.outputs.size(); ++at)
    rewriter.give(call.outputs[at], node.outputs[at], row_major(3));
}

std::int64_t state_terms(const Graph& graph, const Node& node) {
  return volume(graph.values[operands(node, "params").at(1)].shape).value() /
         graph.values[node.outputs[1]].shape.back().value();
}

}  // namespace

std::vector<Form> recurrent_forms() {
  return {{"recurrent", is_recurrent, never, state_terms, write_recurrent<false>},
          {"steps", fits_recurrence_kernel, never, state_terms, write_recurrent<true>}};
}

}  // namespace trtcore::placement
