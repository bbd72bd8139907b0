// LSTM, GRU and plain recurrent networks: a loop for each layer and direction.
#include "convert/composed.h"
#include "convert/families.h"

namespace trtcore::convert {
namespace {

constexpr std::int64_t kShortRow = 64;

using States = std::vector<Tensor>;
// The next states, from the input's and the hidden state's share of the gates. All are float32.
using Cell = std::function<States(const Tensor& from_input, const Tensor& from_hidden, const States& states)>;

// The weights of one layer in one direction. The biases and the projection may be absent.
struct Parameters {
  Tensor input_weight;
  Tensor hidden_weight;
  Tensor input_bias;
  Tensor hidden_bias;
  Tensor projection;
};

Tensor affine(const Tensor& x, const Tensor& weight, const Tensor& bias) {
  const Tensor product = matmul(x, weight, true);
  return bias.present() ? product + bias : product;
}

Tensor gate(const Tensor& gates, int index, int count) {
  const Size width = floor_div(gates.size(1), count);
  return narrow(gates, 1, width * index, width);
}

States lstm_cell(const Tensor& from_input, const Tensor& from_hidden, const States& states) {
  const Tensor gates = from_input + from_hidden;
  const auto open = [&](int index) { return activation("SIGMOID", gate(gates, index, 4)); };
  const Tensor memory = open(1) * states[1] + open(0) * activation("TANH", gate(gates, 2, 4));
  return {open(3) * activation("TANH", memory), memory};
}

States gru_cell(const Tensor& from_input, const Tensor& from_hidden, const States& states) {
  const auto open = [&](int index) {
    return activation("SIGMOID", gate(from_input, index, 3) + gate(from_hidden, index, 3));
  };
  const Tensor candidate = activation("TANH", gate(from_input, 2, 3) + open(0) * gate(from_hidden, 2, 3));
  return {candidate + open(1) * (states[0] - candidate)};
}

Cell plain_cell(const std::string& function) {
  return [function](const Tensor& from_input, const Tensor& from_hidden, const States& /*states*/) {
    return States{activation(function, from_input + from_hidden)};
  };
}

// The hidden state after each step, then the final states. The input's share of all steps is one product.
States run_direction(const Tensor& x, const States& initial, const Parameters& weights, bool reverse,
                     const Cell& cell) {
  // TensorRT-RTX 1.6 takes minutes to build a loop around a product with one short row, and under a second with two.
  if (x.size(1) == 1 && x.builder->bounds(initial[0].size(1)).high < kShortRow) {
    States doubled;
    for (const Tensor& state : initial) doubled.push_back(net::concat({state, state}, 0));
    States results = run_direction(net::concat({x, x}, 1), doubled, weights, reverse, cell);
    for (Tensor& result : results) result = narrow(result, result.rank() - 2, 0, 1);
    return results;
  }
  const auto step = [&](const Tensor& from_input, States states) {
    const Tensor from_hidden = affine(states[0], weights.hidden_weight, weights.hidden_bias);
    for (Tensor& state : states) state = widened(state);
    states = cell(widened(from_input), widened(from_hidden), states);
    for (Tensor& state : states) state = cast(state, x.dtype);
    if (weights.projection.present()) states[0] = matmul(states[0], weights.projection, true);
    return states;
  };
  return scan(affine(x, weights.input_weight, weights.input_bias), initial, reverse, step);
}

std::vector<Parameters> read_parameters(Op& op, std::size_t count) {
  const std::vector<Tensor> flat = op.tensors("params");
  const bool biased = op.flag("has_biases");
  const std::size_t each = flat.size() / count;
  std::vector<Parameters> result;
  for (std::size_t first = 0; first < flat.size(); first += each) {
    const auto at = [&](std::size_t index, bool given = true) {
      return given ? cast(flat.at(first + index), op.dtype()) : Tensor{};
    };
    result.push_back({at(0), at(1), at(2, biased), at(3, biased), at(each - 1, each % 2 == 1)});
  }
  return result;
}

Results recur(Op& op, const Cell& cell) {
  const std::int64_t layers = op.integer("num_layers");
  const bool drops = op.flag("dropout");
  require(!op.flag("train") || !drops || layers == 1, "its dropout is random");
  const int directions = op.flag("bidirectional") ? 2 : 1;
  const int time_axis = op.flag("batch_first") ? 1 : 0;
  const std::vector<Parameters> parameters = read_parameters(op, layers * directions);
  const States given = op.tensors("hx");

  Tensor x = transpose(op.operand("input", op.dtype()), 0, time_axis);
  std::vector<States> finals(given.size());
  for (std::int64_t layer = 0; layer < layers; ++layer) {
    std::vector<Tensor> outputs;
    for (int direction = 0; direction < directions; ++direction) {
      const std::int64_t index = layer * directions + direction;
      States initial;
      for (const Tensor& all : given) initial.push_back(cast(squeeze(narrow(all, 0, index, 1), 0), x.dtype));
      const States results = run_direction(x, initial, parameters.at(index), direction == 1, cell);
      outputs.push_back(results.front());
      for (std::size_t state = 0; state < given.size(); ++state) {
        finals[state].push_back(unsqueeze(results[state + 1], 0));
      }
    }
    x = concat(outputs, 2);
  }
  Results results = transpose(x, 0, time_axis);
  for (const States& parts : finals) results.push_back(concat(parts, 0));
  return results;
}

}  // namespace

void add_recurrent(Registry& registry) {
  registry.add({"lstm.input"}, [](Op& op) { return recur(op, lstm_cell); });
  registry.add({"gru.input"}, [](Op& op) { return recur(op, gru_cell); });
  registry.add({"rnn_tanh.input"}, [](Op& op) { return recur(op, plain_cell("TANH")); });
  registry.add({"rnn_relu.input"}, [](Op& op) { return recur(op, plain_cell("RELU")); });
}

}  // namespace trtcore::convert
