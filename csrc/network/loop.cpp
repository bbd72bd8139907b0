#include <algorithm>

#include "network/rules.h"

namespace trtcore::net {

std::vector<Tensor> scan(const Tensor& sequence, const std::vector<Tensor>& initial, bool reverse, const Step& step) {
  require_axis(sequence, 0);
  require(!sequence.empty() && !initial.empty(), "TensorRT's loop needs elements and a state");
  Builder& builder = *sequence.builder;
  const Tensor count = cast(builder.size(sequence.size(0)), DType::Int32);

  std::vector<Tensor> inputs{sequence, count};
  std::vector<TensorType> types{{sequence.dtype, {sequence.shape.begin() + 1, sequence.shape.end()}}};
  for (const Tensor& state : initial) {
    require_same_dtype("loop", sequence, state);
    inputs.push_back(state);
    types.push_back({state.dtype, state.shape});
  }
  const std::vector<Tensor> current = builder.add_many("loop", inputs, {{"reverse", reverse}}, types);
  const std::vector<Tensor> next = step(current.front(), {current.begin() + 1, current.end()});

  // Reading the element keeps the start of the loop alive for as long as its end is.
  inputs = {current.front()};
  for (std::size_t index = 0; index < initial.size(); ++index) {
    require_same_dtype("loop", initial[index], next.at(index));
    require(std::ranges::equal(initial[index].shape, next[index].shape, may_equal), "a loop's state cannot turn from ",
            initial[index].shape, " into ", next[index].shape);
    inputs.push_back(next[index]);
  }
  types.front().shape = initial.front().shape;
  types.front().shape.insert(types.front().shape.begin(), sequence.size(0));
  return builder.add_many("loop_end", inputs, {}, types);
}

}  // namespace trtcore::net
