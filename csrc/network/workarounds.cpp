#include "network/workarounds.h"

#include <algorithm>
#include <limits>

namespace trtcore::net::workaround {
namespace {

// Whether the tensor is a convolution's result, perhaps after pointwise layers that TensorRT fuses into it.
bool comes_from_convolution(const Tensor& x) {
  const Layer* layer = x.builder->producer(x);
  if (layer == nullptr) return false;
  if (layer->kind == "convolution" || layer->kind == "deconvolution") return true;
  std::vector<Tensor> computed;
  for (const int id : layer->inputs) {
    const Tensor input{x.builder, id, x.dtype, {}};
    if (input.present() && !x.builder->weights(input)) computed.push_back(input);
  }
  const bool pointwise = layer->kind == "activation" || layer->kind == "elementwise" || layer->kind == "reshape";
  return pointwise && computed.size() == 1 && comes_from_convolution(computed.front());
}

}  // namespace

std::optional<Tensor> sum_of_convolutions(const Tensor& a, const Tensor& b) {
  if (a.dtype != DType::Float32 || a.shape != b.shape || a.rank() >= kMaxRank) return std::nullopt;
  if (!comes_from_convolution(a) || !comes_from_convolution(b)) return std::nullopt;
  return reduce("SUM", concat({unsqueeze(a, 0), unsqueeze(b, 0)}, 0), {0}, false);
}

std::optional<Tensor> product_of_squares(const Tensor& a, const Tensor& b, bool transpose_b) {
  // Spare columns make the operands differ, and this many keep the rows aligned.
  constexpr int kSpare = 8;
  const bool squares = a.size(-1) == a.size(-2) && b.size(-1) == b.size(-2) && a.size(-1) != 1;
  if (!squares || volume(a.shape) != volume(b.shape) || a.builder->weights(a) || b.builder->weights(b)) {
    return std::nullopt;
  }
  const int axis = b.rank() - (transpose_b ? 2 : 1);
  Shape spare = b.shape;
  spare[axis] = kSpare;
  const Tensor wide = matmul(a, concat({b, full(*b.builder, spare, b.dtype, 0)}, axis), transpose_b);
  return narrow(wide, wide.rank() - 1, 0, b.size(-1));
}

std::optional<Tensor> half_gelu(const std::string& function, const Tensor& x) {
  if (x.dtype != DType::Float16 || !function.starts_with("GELU")) return std::nullopt;
  return cast(activation(function, cast(x, DType::Float32)), x.dtype);
}

std::optional<Tensor> average_without_padding(const Tensor& x, const Ints& size, const Window& window) {
  if (std::ranges::max(window.pad_before) == 0 && std::ranges::max(window.pad_after) == 0) return std::nullopt;
  Shape plane = x.shape;
  plane[0] = plane[1] = 1;
  const Tensor inside = pooling("AVERAGE", full(*x.builder, plane, x.dtype, 1), size, window, false);
  return pooling("AVERAGE", x, size, window, false) / inside;
}

Tensor reading_elements(const Tensor& result, const Tensor& input) {
  const Tensor numbers = cast(input.dtype == DType::UInt8 ? cast(input, DType::Float32) : input, DType::Int32);
  const Tensor any = reduce("MAX", numbers, axis_range(0, input.rank()), false);
  // No square is 2, even where it wraps, but TensorRT does not know that.
  return select(equal(any * any, 2), like(result, 0), result);
}

std::optional<Tensor> additive_mask(const Tensor& mask, DType dtype) {
  if (!mask.present() || mask.dtype != DType::Bool) return std::nullopt;
  Builder& builder = *mask.builder;
  return select(mask, builder.scalar(dtype, 0), builder.scalar(dtype, -std::numeric_limits<double>::infinity()));
}

}  // namespace trtcore::net::workaround
