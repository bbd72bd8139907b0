// Conditions that several layers share.
#pragma once

#include <algorithm>
#include <string_view>

#include "network/layers.h"

namespace trtcore::net {

inline bool one_of(std::string_view word, std::initializer_list<std::string_view> words) {
  return std::ranges::find(words, word) != words.end();
}

inline bool is_index(DType dtype) { return dtype == DType::Int32 || dtype == DType::Int64; }

inline bool is_number(DType dtype) { return is_float(dtype) || is_index(dtype); }

// Sizes with different expressions may be equal in every call, so only a known difference is a conflict.
inline bool may_equal(const Size& a, const Size& b) {
  const Size gap = a - b;
  return !gap.known() || gap == 0;
}

inline void require_dtype(std::string_view layer, const Tensor& x, bool accepted) {
  require(accepted, "TensorRT's ", layer, " does not take ", x.dtype);
}

inline void require_same_dtype(std::string_view layer, const Tensor& a, const Tensor& b) {
  require(!b.present() || a.dtype == b.dtype, "TensorRT's ", layer, " needs one type, and got ", a.dtype, " and ",
          b.dtype);
}

inline void require_axis(const Tensor& x, int axis) {
  require(axis >= 0 && axis < x.rank(), "a tensor of shape ", x.shape, " has no axis ", axis);
}

// The same tensor, reshaped to its own shape. TensorRT then knows which changing sizes of two tensors are equal, and
// does not put a broadcast between them that would keep it from fusing.
Tensor with_stated_sizes(const Tensor& x);

inline Ints to_ints(const Axes& axes) { return {axes.begin(), axes.end()}; }

}  // namespace trtcore::net
