#include <algorithm>
#include <cstring>
#include <limits>
#include <numeric>

#include "network/modulation.h"
#include "network/races.h"
#include "network/rules.h"
#include "network/transposes.h"
#include "network/workarounds.h"

namespace trtcore::net {
namespace {

constexpr std::int64_t kLargestTopK = 3840;
constexpr std::int64_t kLargestFloat16 = 65504;
// Up to this many elements, work on a constant is done here instead of in a layer.
constexpr std::int64_t kSmallConstant = 4096;

Scalar reduction_of_nothing(const std::string& operation) {
  if (operation == "AVG") return std::numeric_limits<double>::quiet_NaN();
  require(operation == "SUM" || operation == "PROD", "an empty tensor has no ", operation);
  return operation == "SUM" ? 0 : 1;
}

// Whether a reduction is long, and has other axes beside the last. If TensorRT-RTX 1.6.1 fuses a layer into such a
// kernel, neighbouring threads read far apart, which is several times as slow as reducing the last axis first.
bool takes_two_steps(const Tensor& x, const Axes& axes) {
  constexpr double kLeastTerms = 1 << 16;
  constexpr std::int64_t kLeastRow = 32;
  // An image may have its channels last in memory, so that its last axis is no row.
  if (x.rank() > 3) return false;
  const int last = x.rank() - 1;
  double rows = 1;
  for (const int axis : axes) {
    const Interval size = x.builder->bounds(x.size(axis));
    if (size.low == 0) return false;
    if (axis != last) rows *= static_cast<double>(size.high);
  }
  const Interval row = x.builder->bounds(x.size(last));
  return std::ranges::count(axes, last) == 1 && rows > 1 && row.low >= kLeastRow &&
         rows * static_cast<double>(row.high) >= kLeastTerms;
}

// An operand with the rank of the result. TensorRT-RTX 1.6.1 fails to build where a lone constant bool decides a
// whole result, as in `x & false`, unless that bool is expanded first.
Tensor aligned(const Tensor& x, const Shape& result) {
  const bool lone_bool = x.dtype == DType::Bool && volume(x.shape) == 1;
  return lone_bool ? expand(x, result) : with_rank(x, static_cast<int>(result.size()));
}

// The elements of a constant, or the one element of an expanded one.
std::optional<Weights> constant_elements(Tensor x) {
  if (auto weights = x.builder->weights(x)) return weights;
  for (const Layer* layer = x.builder->producer(x); layer != nullptr; layer = x.builder->producer(x)) {
    if (layer->weights) return layer->weights->count() == 1 ? layer->weights : std::nullopt;
    const bool copies = layer->kind == "reshape" || (layer->kind == "slice" && layer->inputs.back() == kAbsent);
    if (!copies) break;
    x.id = layer->inputs.front();
  }
  return std::nullopt;
}

bool are_equal_constants(const Tensor& a, const Tensor& b) {
  const auto first = constant_elements(a);
  const auto second = constant_elements(b);
  if (!first || !second || first->count() != second->count() || first->count() == 0) return false;
  const bool lined_up = first->count() == 1 || volume(broadcast(a.shape, b.shape)) == first->count();
  return lined_up && std::memcmp(first->data(), second->data(), first->bytes()) == 0;
}

// The result of a convolution, perhaps with sums after it, that x is a reshape of with fewer axes.
std::optional<Tensor> convolution_behind(const Tensor& x) {
  Builder& builder = *x.builder;
  Tensor source = x;
  const Layer* layer = builder.producer(x);
  for (; layer != nullptr && layer->kind == "reshape"; layer = builder.producer(source)) {
    source = builder.tensor(layer->inputs.front());
  }
  while (layer != nullptr && layer->kind == "elementwise") layer = builder.producer(builder.tensor(layer->inputs[0]));
  const bool is_squeezed = layer != nullptr && layer->kind == "convolution" && x.rank() < 4 && source.rank() == 4;
  return is_squeezed ? std::optional(source) : std::nullopt;
}

// TensorRT-RTX 1.6.1 makes a number that is added to a 1-D convolution its bias, and then fails to build unless that
// has four axes. So the number is added before the convolution loses its last axis.
std::optional<Tensor> shifted_convolution(const std::string& operation, const Tensor& x, const Tensor& shift) {
  const auto number = constant_elements(shift);
  if (!number || number->count() != 1 || broadcast(x.shape, shift.shape) != x.shape) return std::nullopt;
  const auto source = convolution_behind(x);
  if (!source) return std::nullopt;
  return reshape(elementwise(operation, *source, x.builder->constant(*number, {1, 1, 1, 1})), x.shape);
}

// The operands have the rank of the result.
Tensor pointwise(const std::string& kind, const std::vector<Tensor>& operands, const Attributes& attributes,
                 const TensorType& result) {
  Builder& builder = *operands.front().builder;
  if (!is_float(result.dtype)) return builder.add(kind, operands, attributes, result);
  for (const Tensor& x : operands) {
    const auto product = x.shape == result.shape ? as_permuted_product(x) : std::nullopt;
    if (!product) continue;
    std::vector<Tensor> before = operands;
    for (Tensor& each : before) each = permute(each, inverse(product->order));
    // Two products that were moved in different ways cannot both be met.
    if (std::ranges::any_of(before, [](const Tensor& each) { return as_permuted_product(each).has_value(); })) break;
    return permute(pointwise(kind, before, attributes, {result.dtype, product->source.shape}), product->order);
  }
  const auto stacks = workaround::as_stacks(operands, result.shape);
  if (!stacks) return builder.add(kind, operands, attributes, result);
  const Shape shape = broadcast(stacks->front().shape, stacks->back().shape);
  return reshape(builder.add(kind, *stacks, attributes, {result.dtype, shape}), result.shape);
}

// A cast that is neither folded nor moved.
Tensor cast_layer(const Tensor& x, DType dtype) {
  return x.dtype == dtype ? x : x.builder->add("cast", {x}, {}, {dtype, x.shape});
}

}  // namespace

Tensor cast(const Tensor& x, DType dtype) {
  if (x.dtype == dtype) return x;
  const auto weights = x.builder->weights(x);
  if (weights && weights->count() <= kSmallConstant && (is_number(dtype) || dtype == DType::Bool)) {
    return x.builder->constant(weights->to(dtype), values(x.shape));
  }
  if (const auto safe = workaround::narrowed_deconvolution(x, dtype)) return *safe;
  return pointwise("cast", {x}, {}, {dtype, x.shape});
}

Tensor elementwise(const std::string& operation, const Tensor& a, const Tensor& b) {
  require_same_dtype(operation, a, b);
  if (one_of(operation, {"AND", "OR", "XOR"})) {
    require_dtype(operation, a, a.dtype == DType::Bool);
  } else if (operation != "EQUAL") {
    require_dtype(operation, a, operation == "POW" ? is_float(a.dtype) : is_number(a.dtype));
  }
  if (one_of(operation, {"SUM", "SUB"})) {
    if (const auto safe = shifted_convolution(operation, a, b)) return *safe;
    if (const auto safe = operation == "SUM" ? shifted_convolution(operation, b, a) : std::nullopt) return *safe;
  }
  const Shape shape = broadcast(a.shape, b.shape);
  const DType dtype = one_of(operation, {"EQUAL", "GREATER", "LESS"}) ? DType::Bool : a.dtype;
  const auto operand = [&](const Tensor& x) { return cut_beforehand(aligned(x, shape), shape); };
  const auto [first, second] = workaround::without_race(a, b, shape);
  return pointwise("elementwise", {operand(first), operand(second)}, {{"operation", operation}}, {dtype, shape});
}

Tensor unary(const std::string& operation, const Tensor& x) {
  if (operation == "NOT") {
    require_dtype(operation, x, x.dtype == DType::Bool);
  } else {
    require_dtype(operation, x, one_of(operation, {"ABS", "NEG", "SIGN"}) ? is_number(x.dtype) : is_float(x.dtype));
  }
  const DType dtype = one_of(operation, {"ISINF", "ISNAN"}) ? DType::Bool : x.dtype;
  const Tensor operand = operation == "ROUND" ? workaround::quotient_for_rounding(x).value_or(x) : x;
  return x.builder->add("unary", {operand}, {{"operation", operation}}, {dtype, x.shape});
}

Tensor activation(const std::string& function, const Tensor& x, double alpha, double beta) {
  require_dtype(function, x, is_float(x.dtype));
  if (const auto safe = workaround::half_gelu(function, x)) return *safe;
  return pointwise("activation", {x}, {{"function", function}, {"alpha", alpha}, {"beta", beta}}, {x.dtype, x.shape});
}

Tensor select(const Tensor& condition, const Tensor& then, const Tensor& otherwise) {
  require_dtype("select condition", condition, condition.dtype == DType::Bool);
  require_same_dtype("select", then, otherwise);
  // TensorRT-RTX 1.6.1 fails to build a choice between equal constants, if they are bools or integers.
  if (then.dtype == DType::Bool) return (condition & then) | ((!condition) & otherwise);
  const Shape shape = broadcast(condition.shape, broadcast(then.shape, otherwise.shape));
  if (is_index(then.dtype) && are_equal_constants(then, otherwise)) return expand(then, shape);
  const int rank = static_cast<int>(shape.size());
  const auto [first, second] = workaround::without_race(then, otherwise, shape);
  return then.builder->add("select", {with_rank(condition, rank), with_rank(first, rank), with_rank(second, rank)}, {},
                           {then.dtype, shape});
}

Tensor softmax(const Tensor& x, int axis) {
  require_dtype("softmax", x, is_float(x.dtype));
  if (x.rank() < 2) return reshape(softmax(with_rank(x, 2), 1), x.shape);
  require_axis(x, axis);
  // TensorRT rounds the sum of the exponentials to float16, and each of them can be 1.
  if (x.dtype == DType::Float16 && x.builder->bounds(x.size(axis)).high > kLargestFloat16) {
    return cast(softmax(cast(x, DType::Float32), axis), x.dtype);
  }
  return x.builder->add("softmax", {x}, {{"axis", std::int64_t{axis}}}, {x.dtype, x.shape});
}

Tensor reduce(const std::string& operation, const Tensor& x, const Axes& axes, bool keep_axes) {
  require_dtype("reduce", x, operation == "AVG" ? is_float(x.dtype) : is_number(x.dtype));
  if (axes.empty()) return x;
  for (const int axis : axes) require_axis(x, axis);
  Shape shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (std::ranges::find(axes, axis) == axes.end()) {
      shape.push_back(x.size(axis));
    } else if (keep_axes) {
      shape.emplace_back(1);
    }
  }
  if (x.empty()) return full(*x.builder, shape, x.dtype, volume(shape) == 0 ? 0 : reduction_of_nothing(operation));
  if (takes_two_steps(x, axes)) {
    // One layer would not round its partial sums.
    const Tensor rows = reduce(operation, is_half(x.dtype) ? cast(x, DType::Float32) : x, {x.rank() - 1}, true);
    return cast(reduce(operation, rows, axes, keep_axes), x.dtype);
  }
  return x.builder->add("reduce", {x}, {{"operation", operation}, {"axes", to_ints(axes)}, {"keep", keep_axes}},
                        {x.dtype, shape});
}

Tensor cumulative_sum(const Tensor& x, int axis) {
  require_dtype("cumulative sum", x, is_number(x.dtype));
  require_axis(x, axis);
  return x.builder->add("cumulative", {x, x.builder->scalar(DType::Int32, axis)}, {}, {x.dtype, x.shape});
}

std::pair<Tensor, Tensor> top_k(const Tensor& x, const Size& k, int axis, bool largest) {
  require_dtype("top-k", x, is_number(x.dtype));
  require_axis(x, axis);
  require(x.builder->bounds(k).high <= kLargestTopK, "TensorRT's top-k returns at most ", kLargestTopK, " values");
  if (x.rank() == 1) {
    const auto [values, indices] = top_k(unsqueeze(x, 0), k, 1, largest);
    return {squeeze(values, 0), squeeze(indices, 0)};
  }
  Shape shape = x.shape;
  shape[axis] = k;
  const auto outputs =
      x.builder->add_many("top_k", {x, k.known() ? Tensor{} : cast(x.builder->size(k), DType::Int32)},
                          {{"k", k.known() ? k.value() : 1}, {"axis", std::int64_t{axis}}, {"largest", largest}},
                          {{x.dtype, shape}, {DType::Int32, shape}});
  return {outputs[0], cast(outputs[1], DType::Int64)};
}

Tensor matmul(const Tensor& a, const Tensor& b, bool transpose_b) {
  require_same_dtype("matrix multiply", a, b);
  require_dtype("matrix multiply", a, is_float(a.dtype));
  require(a.rank() >= 2 && b.rank() >= 2 && may_equal(a.size(-1), b.size(transpose_b ? -1 : -2)), "matrices of shapes ",
          a.shape, " and ", b.shape, " do not multiply");
  Shape shape = broadcast({a.shape.begin(), a.shape.end() - 2}, {b.shape.begin(), b.shape.end() - 2});
  shape.push_back(a.size(-2));
  shape.push_back(b.size(transpose_b ? -2 : -1));
  if (a.empty() || b.empty()) return full(*a.builder, shape, a.dtype, 0);
  require(a.dtype != DType::Float32 || a.builder->has_layer("float32_matmul"),
          "TensorRT-RTX has no float32 matrix multiplication on Turing GPUs; precision=torch.float16 avoids it");
  if (const auto rows = b.rank() == 2 ? as_permuted_rows(a) : std::nullopt) {
    return permute(matmul(rows->source, b, transpose_b), rows->order);
  }
  if (const auto safe = workaround::thin_product(a, b, transpose_b)) return *safe;
  if (const auto safe = workaround::product_of_squares(a, b, transpose_b)) return *safe;
  if (const auto safe = workaround::product_of_plain_matrices(a, b, transpose_b)) return *safe;
  if (const auto safe = workaround::half_product_thin_at_times(a, b, transpose_b)) return *safe;
  const int rank = static_cast<int>(shape.size());
  // TensorRT sums float16 products in float16. If casts touch the product on every side, it drops them and sums in
  // float32. With any layer between, or with a constant that is cast here, the operands really become float32.
  const DType summed = a.dtype == DType::Float16 ? DType::Float32 : a.dtype;
  const bool open_stack = summed != a.dtype && !known({shape.begin(), shape.end() - 2});
  const auto operand = [&](const Tensor& x) {
    return cast_layer(with_rank(open_stack ? with_stated_sizes(x) : x, rank), summed);
  };
  const Tensor product =
      a.builder->add("matmul", {operand(a), operand(b)}, {{"transpose_b", transpose_b}}, {summed, shape});
  return cast_layer(product, a.dtype);
}

Tensor matmul_by_terms(const Tensor& a, const Tensor& b, bool transpose_b, DType dtype) {
  const Tensor left = unsqueeze(a, a.rank() - 1);
  const Tensor right = unsqueeze(transpose_b ? b : transpose(b, b.rank() - 2, b.rank() - 1), b.rank() - 2);
  const Tensor terms = cast(left, dtype) * cast(right, dtype);
  return reduce("SUM", terms, {terms.rank() - 1}, false);
}

Tensor iota(Builder& builder, const Size& length) {
  if (length.known() && length.value() <= kSmallConstant) {
    Ints steps(length.value());
    std::iota(steps.begin(), steps.end(), 0);
    return builder.constant(Weights::of(DType::Int64, steps), {length.value()});
  }
  return builder.add("linspace", {builder.sizes({length}), builder.scalar(DType::Int64, 0), builder.sizes({1})}, {},
                     {DType::Int64, {length}});
}

}  // namespace trtcore::net
