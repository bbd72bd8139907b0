#pragma once

#include <torch/csrc/stable/library.h>

#include <array>

#include "common/errors.h"
#include "ops/tensors.h"

namespace trtcore::ops {

// Calls one of ATen's operators with all of its arguments, and returns the stack that begins with its results. `name`
// is such as "mul.Tensor".
template <class... Arguments>
auto dispatch(std::string_view name, const Arguments&... arguments) {
  const std::size_t dot = std::min(name.find('.'), name.size());
  const std::string overload(name.substr(std::min(dot + 1, name.size())));
  std::array<StableIValue, sizeof...(Arguments)> stack{torch::stable::detail::from(arguments)...};
  if (torch_call_dispatcher(text("aten::", name.substr(0, dot)).c_str(), overload.c_str(), stack.data(),
                            TORCH_ABI_VERSION) != 0) {
    throw ExecutionError("aten::", name, " failed");
  }
  return stack;
}

inline Tensor tensor_in(StableIValue result) { return torch::stable::detail::to<Tensor>(result); }

// For an operator that gives one tensor.
template <class... Arguments>
Tensor aten(std::string_view name, const Arguments&... arguments) {
  return tensor_in(dispatch(name, arguments...).front());
}

}  // namespace trtcore::ops
