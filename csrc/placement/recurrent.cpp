// The form of recurrent layers.
#include <algorithm>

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

void write_recurrent(Rewriter& rewriter, const Node& node, const Node* /*activation*/) {
  const Order steps_first = flag(node, "batch_first") ? Order{1, 0, 2} : row_major(3);
  const auto state = [&](int id) { return rewriter.dense_operand(id, row_major(3)); };
  Node call = node;
  call.set("input",
           ref(rewriter.strided_operand(node.operand("input"), steps_first, [](const Ints&) { return true; })));
  if (node.operand("hx") != kNoValue) {
    call.set("hx", ref(state(node.operand("hx"))));
  } else {
    std::vector<int> states = operands(node, "hx");
    std::ranges::transform(states, states.begin(), state);
    call.set("hx", refs(states));
  }
  call.set("params", refs(in_one_buffer(rewriter, operands(node, "params"))));
  call.set("train", {false});
  for (int& id : call.outputs) id = rewriter.add(rewriter.value(id).dtype, rewriter.shape(id));
  rewriter.call(call);
  const int steps = call.outputs.front();
  const Ints shape = permuted(rewriter.shape(steps), steps_first);
  const int moved = rewriter.call("aten.permute", {{"self", ref(steps)}, {"dims", list(steps_first)}}, steps, shape);
  rewriter.give(moved, node.outputs.front(), steps_first);
  for (std::size_t at = 1; at < node.outputs.size(); ++at)
    rewriter.give(call.outputs[at], node.outputs[at], row_major(3));
}

std::int64_t state_terms(const Graph& graph, const Node& node) {
  return volume(graph.values[operands(node, "params").at(1)].shape).value() /
         graph.values[node.outputs[1]].shape.back().value();
}

}  // namespace

std::vector<Form> recurrent_forms() { return {{"recurrent", is_recurrent, never, state_terms, write_recurrent}}; }

}  // namespace trtcore::placement
