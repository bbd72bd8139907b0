// One function for each kind of TensorRT layer. Each throws Unsupported where TensorRT would refuse, and
// works out the result's type and shape. Axes are never negative here, and operands are never promoted.
#pragma once

#include <functional>
#include <string>
#include <utility>
#include <vector>

#include "network/network.h"

namespace trtcore::net {

using Axes = std::vector<int>;

// --- Arithmetic (arithmetic.cpp) ---

Tensor cast(const Tensor& x, DType dtype);
// SUM PROD SUB DIV FLOOR_DIV POW MIN MAX AND OR XOR EQUAL GREATER LESS, with NumPy's broadcasting.
// MIN and MAX may drop a NaN. Integer DIV truncates. POW takes floats only, as TensorRT's is inexact on
// integers.
Tensor elementwise(const std::string& operation, const Tensor& a, const Tensor& b);
// EXP LOG SQRT RECIP ABS NEG SIN COS TAN SINH COSH ASIN ACOS ATAN ASINH ACOSH ATANH CEIL FLOOR ERF NOT SIGN
// ROUND ISINF ISNAN.
Tensor unary(const std::string& operation, const Tensor& x);
// RELU SIGMOID TANH LEAKY_RELU HARD_SIGMOID GELU_ERF GELU_TANH. HARD_SIGMOID may drop a NaN.
Tensor activation(const std::string& function, const Tensor& x, double alpha = 0, double beta = 0);
Tensor select(const Tensor& condition, const Tensor& then, const Tensor& otherwise);
Tensor softmax(const Tensor& x, int axis);
// SUM PROD AVG MIN MAX. MIN and MAX may drop a NaN. No axes, or an empty tensor, is allowed.
Tensor reduce(const std::string& operation, const Tensor& x, const Axes& axes, bool keep_axes);
Tensor cumulative_sum(const Tensor& x, int axis);
// The k largest or smallest values in order, and their int64 indices. A NaN makes both unusable.
std::pair<Tensor, Tensor> top_k(const Tensor& x, const Size& k, int axis, bool largest);
// Both operands have rank 2 or more; the leading axes broadcast.
Tensor matmul(const Tensor& a, const Tensor& b, bool transpose_b = false);
// The same product from elementwise terms and their sum, both in `dtype`.
Tensor matmul_by_terms(const Tensor& a, const Tensor& b, bool transpose_b, DType dtype);
// 0, 1, ..., length - 1 as int64.
Tensor iota(Builder& builder, const Size& length);

// --- Moving data (movement.cpp) ---

Tensor reshape(const Tensor& x, const Shape& shape);
Tensor permute(const Tensor& x, const Axes& order);
// Element i of an axis is x[start + i * stride]. Outside x, the mode is STRICT_BOUNDS (never happens), WRAP,
// CLAMP, REFLECT or FILL, which takes `fill`, of rank 0.
Tensor slice(const Tensor& x, const Shape& start, const Shape& size, const Shape& stride,
             const std::string& mode = "STRICT_BOUNDS", const Tensor& fill = {});
Tensor concat(const std::vector<Tensor>& parts, int axis);
// Replaces the axis by the axes of `indices`. As in all gathers, an index out of range gives zeros. Negative ones
// count from the end, and are allowed only along an axis of fixed length.
Tensor gather(const Tensor& x, const Tensor& indices, int axis);
// As torch.gather, but every other axis of `indices` is as long as that of x.
Tensor gather_elements(const Tensor& x, const Tensor& indices, int axis);
// As torch.scatter, for indices that are not negative. Which of two writes to one place wins is unspecified.
Tensor scatter_elements(const Tensor& x, const Tensor& indices, const Tensor& updates, int axis);
// The last axis of `indices` addresses the leading axes of x.
Tensor scatter_nd(const Tensor& x, const Tensor& indices, const Tensor& updates);

// An image (batch, channels, height, width) can enter or leave a network with its channels last in memory, which is
// how convolutions hold it. Its shape stays the same, so outside the network its elements seem out of order.

// The image in an input that nothing else reads.
Tensor from_channels_last(const Tensor& x);
// The output for an image. Nothing else may read it.
Tensor to_channels_last(const Tensor& x);

// --- Neural network layers (neural.cpp) ---

// How a window moves over the 2 or 3 spatial axes.
struct Window {
  Ints stride;
  Ints pad_before;
  Ints pad_after;
  Ints dilation;
};
// `bias` may be absent.
Tensor convolution(const Tensor& x, const Tensor& kernel, const Tensor& bias, const Window& window,
                   std::int64_t groups);
// Padding crops the result. The kernel's axes are (in, out / groups, ...).
Tensor deconvolution(const Tensor& x, const Tensor& kernel, const Tensor& bias, const Window& window,
                     std::int64_t groups);
inline constexpr std::int64_t kLargestPoolingWindow = 100000;
// MAX, which may drop a NaN, or AVERAGE. Sizes round down, and there is no dilation.
Tensor pooling(const std::string& type, const Tensor& x, const Ints& size, const Window& window, bool exclude_padding);
// Normalises over `axes`. Scale and bias have the rank of x.
Tensor normalization(const Tensor& x, const Tensor& scale, const Tensor& bias, const Axes& axes, double epsilon);
// Normalises each group of an image's channels. Scale and bias have the rank of x, and an element for each channel.
Tensor group_normalization(const Tensor& x, const Tensor& scale, const Tensor& bias, std::int64_t groups,
                           double epsilon);
// NEAREST (rounding down), LINEAR or CUBIC, with coordinates ASYMMETRIC, HALF_PIXEL or ALIGN_CORNERS.
Tensor resize(const Tensor& x, const Shape& shape, const std::string& mode, const std::string& coordinates);
// NEAREST, LINEAR or CUBIC; outside the image FILL, CLAMP or REFLECT.
Tensor grid_sample(const Tensor& x, const Tensor& grid, const std::string& mode, const std::string& outside,
                   bool align_corners);
// softmax(q k' + mask) v over (batch, heads, length, size), unscaled. The mask is absent, additive, or true
// where a key is attended. A row with no key is unspecified.
Tensor attention(const Tensor& query, const Tensor& key, const Tensor& value, const Tensor& mask, bool causal);
// Turns each pair (i, i + size / 2) of x (batch, heads, length, size) by cos and sin (batch, length, size / 2).
Tensor rotary_embedding(const Tensor& x, const Tensor& cos, const Tensor& sin);

// --- Loops (loop.cpp) ---

// Adds the layers that give the next states. It may not hold another loop.
using Step = std::function<std::vector<Tensor>(const Tensor& element, const std::vector<Tensor>& states)>;
// Visits the elements along axis 0. Gives the first state after each step, at its element's place, and then the
// final states. The layers of the step lie between a "loop" and a "loop_end" layer.
std::vector<Tensor> scan(const Tensor& sequence, const std::vector<Tensor>& initial, bool reverse, const Step& step);

// --- Shorthands for the layers above (shorthands.cpp) ---

// The shape to which both broadcast.
Shape broadcast(const Shape& a, const Shape& b);
// A constant of rank 0 with the type of x.
Tensor like(const Tensor& x, Scalar value);
Tensor full(Builder& builder, const Shape& shape, DType dtype, Scalar value);
// Adds leading axes of size 1.
Tensor with_rank(const Tensor& x, int rank);
Tensor unsqueeze(const Tensor& x, int axis);
Tensor squeeze(const Tensor& x, int axis);
Tensor transpose(const Tensor& x, int first, int second);
Tensor expand(const Tensor& x, const Shape& shape);
// `length` elements of one axis, from `start`, `step` apart.
Tensor narrow(const Tensor& x, int axis, const Size& start, const Size& length, const Size& step = 1);
// Of this length along the axis: `before` zeros, the elements, and zeros again.
Tensor zero_padded(const Tensor& x, int axis, const Size& before, const Size& length);
// The axes from `first` up to, but without, `last`.
Axes axis_range(int first, int last);

Tensor operator+(const Tensor& a, const Tensor& b);
Tensor operator-(const Tensor& a, const Tensor& b);
Tensor operator*(const Tensor& a, const Tensor& b);
Tensor operator/(const Tensor& a, const Tensor& b);
Tensor operator<(const Tensor& a, const Tensor& b);
Tensor operator>(const Tensor& a, const Tensor& b);
Tensor operator&(const Tensor& a, const Tensor& b);
Tensor operator|(const Tensor& a, const Tensor& b);
Tensor operator+(const Tensor& a, Scalar b);
Tensor operator-(const Tensor& a, Scalar b);
Tensor operator*(const Tensor& a, Scalar b);
Tensor operator/(const Tensor& a, Scalar b);
Tensor operator<(const Tensor& a, Scalar b);
Tensor operator>(const Tensor& a, Scalar b);
Tensor operator-(const Tensor& x);
Tensor operator!(const Tensor& x);
Tensor equal(const Tensor& a, const Tensor& b);
Tensor equal(const Tensor& a, Scalar b);

}  // namespace trtcore::net
