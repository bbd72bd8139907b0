#include "convert/quantized.h"

#include <algorithm>
#include <cmath>

#include "convert/composed.h"
#include "network/quantized.h"

namespace trtcore::convert {
namespace {

// Up to this many rows, a product waits for its weights, and should read them as they are stored. With more, it is
// quicker to write them out in a float type first, for TensorRT's ordinary kernels.
constexpr std::int64_t kMostRowsOfInt8 = 256;
constexpr std::int64_t kMostRowsOfInt4 = 64;
// Keeps a row of zeros from being divided by zero.
constexpr double kSmallestPeak = 1e-30;

Size rows_in(const Tensor& x) { return volume({x.shape.begin(), x.shape.end() - 1}); }

// Weights without their scales.
Tensor elements_of(Op& op, const Ints& shape, DType dtype, double unit = 1) {
  return dequantized_constant(op.weights("weight"), shape, op.builder().scalar(dtype, unit), 0);
}

// `sums` times each factor, plus the bias if it is present.
Tensor rescaled(const Tensor& sums, const std::vector<Tensor>& factors, const Tensor& bias, DType dtype) {
  Tensor result = widened(sums);
  for (const Tensor& factor : factors) result = result * factor;
  return cast(bias.present() ? result + widened(bias) : result, dtype);
}

// --- Weights alone ---

// Whether the product reads the weights as they are stored. For a range, the profiles of one shape decide, or else its
// geometric middle.
bool reads_stored(const Tensor& x, std::int64_t most) {
  // TensorRT-RTX 1.6.1 fuses int4 into a float32 product too, and then has no kernel for it when the engine loads.
  if (!is_half(x.dtype)) return false;
  const Size rows = rows_in(x);
  const auto is_few = [&](const SymbolValues& exact) { return rows.evaluate(exact) <= most; };
  if (!x.builder->exact_shapes().empty()) return std::ranges::any_of(x.builder->exact_shapes(), is_few);
  const auto [low, high] = x.builder->bounds(rows);
  return std::sqrt(std::max(1.0, static_cast<double>(low)) * static_cast<double>(high)) <= static_cast<double>(most);
}

// For a single row, TensorRT reads int8 in the product's kernel only under one scale for all weights. So the channels'
// scales follow the product. The one scale is such that float16 sums are a little smaller than the loudest channel's.
Tensor product_with_int8(Op& op, const Tensor& x, const Ints& shape, const Tensor& bias) {
  std::vector<float> factors = op.weights("scale").floats();
  const float unit = std::max(std::exp2(std::floor(std::log2(std::ranges::max(factors)))) / 8, 0x1p-14F);
  for (float& each : factors) each /= unit;
  // Nor does it straight after a reshape, which adding zero hides.
  const Tensor rows = reshape(x, {1, rows_in(x), x.size(-1)});
  const net::Layer* source = op.builder().producer(rows);
  const bool is_reshaped = source != nullptr && source->kind == "reshape";
  const Tensor sums =
      matmul(is_reshaped ? elementwise("SUM", rows, like(x, 0)) : rows, elements_of(op, shape, x.dtype, unit), true);
  return rescaled(sums, {op.builder().constant(Weights::owning(std::move(factors)), {shape[0]})}, bias, x.dtype);
}

// A kernel that writes the weights out. TensorRT fuses none into the product if it scales blocks behind a reshape, so
// a channel with one scale is taken as two blocks.
Tensor written_out(Op& op, const Ints& shape, DType dtype) {
  const std::int64_t given = op.weights("scale").count() / shape[0];
  const std::int64_t blocks = given == 1 && shape[1] % 2 == 0 ? 2 : given;
  std::vector<float> scales;
  for (const float each : op.weights("scale").floats()) scales.insert(scales.end(), blocks / given, each);
  const Tensor scale = op.builder().constant(Weights::owning(std::move(scales)), {shape[0], blocks, 1});
  const Tensor elements = reshape(elements_of(op, shape, DType::Float32), {shape[0], blocks, shape[1] / blocks});
  return reshape(cast(elements * scale, dtype), to_shape(shape));
}

// --- Weights and inputs ---

// An input in units of its step, and that step.
struct Stepped {
  Tensor steps;
  Tensor step;
};

// Unless the node gives a step, each row or image takes the one that just covers it along `axes`, so nothing saturates.
// An 8-bit product is followed by a kernel of its own anyway, and the largest magnitude is found in that kernel.
Stepped in_steps(Op& op, const Tensor& input, const Axes& axes, Stored stored) {
  Tensor x = widened(input);
  if (op.has("step")) {
    const Tensor steps = x / op.tensor("step");
    return {op.has("zero") ? steps - op.tensor("zero") : steps, op.tensor("step")};
  }
  if (op.has("smoothing")) x = x * op.tensor("smoothing");
  // Int8 has no NaN. An infinite step brings it back, in every result of the row.
  const Tensor magnitudes = select(is_nan(x), like(x, kInfinity), unary("ABS", x));
  const Tensor peak = elementwise("MAX", reduce("MAX", magnitudes, axes, true), like(x, kSmallestPeak));
  const Tensor step = peak * (1.0 / largest_element(stored));
  return {x / step, step};
}

Stored stored_as(Op& op) { return op.weights("weight").dtype() == DType::Int8 ? Stored::Int8 : Stored::Float8; }

// Sums of elements without their scales would overflow float16, and float32 is twice as much to write.
DType type_of_sums(const Op& op) {
  return is_half(op.dtype()) && op.builder().has_dtype(DType::BFloat16) ? DType::BFloat16 : DType::Float32;
}

}  // namespace

Results dequantize(Op& op) {
  return dequantized_constant(op.weights("self"), values(op.shape()), op.tensor("scale"), 0);
}

Results smooth(Op& op) { return cast(widened(op.tensor("self")) * op.tensor("smoothing"), op.dtype()); }

Results linear_of_quantized_weights(Op& op) {
  const Tensor x = with_rank(op.tensor("input"), 2);
  const Tensor bias = op.operand("bias", op.dtype());
  const Ints shape{op.shape().back().value(), x.size(-1).value()};
  const DType stored = op.weights("weight").dtype();
  const bool has_blocks = op.weights("scale").count() > shape[0];
  if (reads_stored(x, kMostRowsOfInt8) && stored == DType::Int8 && !has_blocks) {
    return reshape(product_with_int8(op, x, shape, bias), op.shape());
  }
  const auto in_blocks = [&] {
    const Tensor scale = op.tensor("scale");
    const Tensor narrow = op.builder().constant(op.weights("scale").to(x.dtype), values(scale.shape));
    return dequantized_constant(op.weights("weight"), shape, narrow, 1);
  };
  const bool reads_int4 = reads_stored(x, kMostRowsOfInt4) && stored == DType::UInt8 && has_blocks;
  const Tensor product = matmul(x, reads_int4 ? in_blocks() : written_out(op, shape, x.dtype), true);
  return reshape(bias.present() ? product + bias : product, op.shape());
}

Results quantized_linear(Op& op) {
  const Tensor x = with_rank(op.tensor("input"), 2);
  const Ints shape{op.shape().back().value(), x.size(-1).value()};
  const auto [steps, step] = in_steps(op, x, {x.rank() - 1}, stored_as(op));
  // A reshape before the steps are found would cut the kernel of a norm in two.
  const auto stacked = [&](const Tensor& each) { return reshape(each, {1, rows_in(x), each.size(-1)}); };
  const DType summed = type_of_sums(op);
  const Tensor sums = matmul(round_to(stacked(steps), stored_as(op), summed), elements_of(op, shape, summed), true);
  const std::vector factors{step.rank() > 0 ? stacked(step) : step, reshape(op.tensor("scale"), {shape[0]})};
  return reshape(rescaled(sums, factors, op.tensor("bias"), op.dtype()), op.shape());
}

Results quantized_convolution(Op& op) {
  const auto [steps, step] = in_steps(op, op.tensor("input"), {1, 2, 3}, stored_as(op));
  const DType summed = type_of_sums(op);
  const Ints padding = op.integers("padding", 2);
  const net::Window window{op.integers("stride", 2), padding, padding, op.integers("dilation", 2)};
  op.ignore({"transposed", "output_padding"});
  const Tensor kernel = elements_of(op, op.integers("kernel", 4), summed);
  const Tensor sums = convolution(round_to(steps, stored_as(op), summed), kernel, {}, window, op.integer("groups"));
  const auto by_channel = [](const Tensor& x) { return x.present() ? reshape(x, {x.size(0), 1, 1}) : x; };
  return rescaled(sums, {step, by_channel(op.tensor("scale"))}, by_channel(op.tensor("bias")), op.dtype());
}

}  // namespace trtcore::convert
