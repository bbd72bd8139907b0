// The rules for the layers of network/arithmetic.cpp, and for others that work on each element alone.
#include <algorithm>
#include <limits>

#include "padding/rules.h"

namespace trtcore::padding {

Tensor neutral(const std::string& operation, const Tensor& x) {
  if (operation == "SUM" || operation == "PROD") return like(x, operation == "SUM" ? 0 : 1);
  const bool lowest = operation == "MAX";
  if (is_float(x.dtype)) return like(x, std::numeric_limits<double>::infinity() * (lowest ? -1 : 1));
  const std::int64_t highest = std::numeric_limits<std::int64_t>::max() >> (64 - 8 * item_size(x.dtype));
  return like(x, lowest ? -highest - 1 : highest);
}

// Before a softmax, TensorRT-RTX 1.6.1 takes a choice of the constant minus infinity for a mask. It then adds seven
// kernels that look for hidden tiles, and beside a mask of the model's own its builder can crash.
Tensor hiding_bias(const Tensor& is_true, DType dtype) { return unary("LOG", cast(is_true, dtype)); }

Tensor hidden(const Tensor& scores, const Tensor& is_true) {
  const Tensor finite = select(is_true, scores, like(scores, 0));
  return finite + hiding_bias(is_true, scores.dtype);
}

Tensor true_mean(Padder& padder, const Padded& x, const Axes& axes, bool keep_axes) {
  Size count = 1;
  for (const int axis : axes) count = count * x.size(axis);
  const Tensor sum = reduce("SUM", cast(padder.zeroed(x, axes), DType::Float32), axes, keep_axes);
  return sum / cast(padder.true_size(count), DType::Float32);
}

namespace {

using Results = std::vector<Padded>;

Results constant(Step& step) { return step.again(plain_layout(step.shape(), step.domain())); }

Results like_first(Step& step) { return step.again(step.inputs.front().layout); }

Results pointwise(Step& step) {
  Layout layout;
  for (const int axis : net::axis_range(0, step.inputs.front().rank())) layout.push_back(step.align(axis));
  return step.again(layout);
}

Results counting(Step& step) {
  const Layout layout = plain_layout(step.shape(), step.domain());
  step.inputs.front() = {step.padder.builder().sizes(step.shape()), {}};
  return step.again(layout);
}

// Zeros, or with `hides` minus infinity, in the padding of scores. It joins the model's own mask, whether that is
// added or chosen, since the builder crashes if two attentions share a mask that is not their last step.
Tensor masked_scores(const Tensor& x, const Tensor& is_true, bool hides, int reach) {
  net::Builder& builder = *x.builder;
  const net::Layer layer = builder.producer(x) != nullptr && reach > 0 ? *builder.producer(x) : net::Layer{};
  if (layer.kind == "cast" && is_float(builder.tensor(layer.inputs[0]).dtype)) {
    const Tensor source = builder.tensor(layer.inputs[0]);
    // The casts around a float16 product must touch it.
    if (is_half(source.dtype)) return cast(masked_scores(source, is_true, hides, reach - 1), x.dtype);
  } else if (layer.kind == "elementwise" && layer.attributes.at("operation") == net::Attribute("SUM")) {
    Tensor scores = builder.tensor(layer.inputs[0]);
    Tensor term = builder.tensor(layer.inputs[1]);
    if (scores.shape != x.shape) std::swap(scores, term);
    scores = masked_scores(scores, is_true, false, reach - 1);
    return scores + masked_scores(term, is_true, hides, 0);
  } else if (layer.kind == "select") {
    const Tensor condition = builder.tensor(layer.inputs[0]);
    const Tensor then = builder.tensor(layer.inputs[1]);
    const Tensor otherwise = builder.tensor(layer.inputs[2]);
    if (otherwise.shape == x.shape)
      return select(condition | !is_true, masked_scores(then, is_true, hides, 0), otherwise);
    return select(condition & is_true, then, masked_scores(otherwise, is_true, hides, 0));
  }
  return hides ? hidden(x, is_true) : select(is_true, x, like(x, 0));
}

Results softmax(Step& step) {
  Padded& x = step.inputs.front();
  if (step.padder.has_padding(x.layout[step.axis()])) {
    constexpr int kMostTerms = 4;
    x = {masked_scores(x, step.padder.is_true(x, {step.axis()}), true, kMostTerms), x.layout};
  }
  return like_first(step);
}

Results reduction(Step& step) {
  Padded& x = step.inputs.front();
  const Axes axes = step.axes("axes");
  const bool keep = step.attribute<bool>("keep");
  Layout layout;
  for (const int axis : net::axis_range(0, x.rank())) {
    const bool reduced = std::ranges::find(axes, axis) != axes.end();
    if (keep || !reduced) layout.push_back(reduced ? Factors{1} : x.layout[axis]);
  }
  if (step.padder.padded_axes(x, axes).empty()) return step.again(layout);
  const auto& operation = step.attribute<std::string>("operation");
  if (operation == "AVG") return {{cast(true_mean(step.padder, x, axes, keep), x.dtype), layout}};
  x = step.padder.masked(x, axes, neutral(operation, x));
  return step.again(layout);
}

Results cumulative(Step& step) {
  const auto axis = step.padder.builder().weights(step.inputs.back());
  if (!axis) throw Unsupported("its axis is computed");
  step.inputs.front() = step.padder.zeroed(step.inputs.front(), {static_cast<int>(axis->at(0).integer())});
  return like_first(step);
}

// Equal values keep their order, so the padding loses even to true elements that are as bad.
Results top_k(Step& step) {
  const int axis = step.axis();
  const bool largest = step.attribute<bool>("largest");
  const Padded dense = step.padder.compacted(step.inputs.front(), {axis});
  Layout layout = dense.layout;
  layout[axis] = plain_layout({step.shape()[axis]}, step.domain()).front();
  const Padded x = step.padder.masked(dense, {axis}, neutral(largest ? "MAX" : "MIN", dense));
  const auto [values, indices] = net::top_k(x, step.shape()[axis], axis, largest);
  return {{values, layout}, {cast(indices, DType::Int32), layout}};
}

// Whether the tensor is a softmax along its last axis, which leaves zeros in the padding of each row that is not NaN.
bool is_softmax(Tensor x) {
  for (const net::Layer* layer = x.builder->producer(x); layer != nullptr; layer = x.builder->producer(x)) {
    if (layer->kind == "softmax") return std::get<std::int64_t>(layer->attributes.at("axis")) == x.rank() - 1;
    if (layer->kind != "cast" && layer->kind != "reshape") return false;
    const Tensor source = x.builder->tensor(layer->inputs.front());
    if (!is_float(source.dtype) || source.rank() == 0 || source.size(-1) != x.size(-1)) return false;
    x = source;
  }
  return false;
}

// Zero times NaN is NaN, so both operands need zeros in the padding of the axis that is summed.
Results product(Step& step) {
  Padded& a = step.inputs.front();
  Padded& b = step.inputs.back();
  const int last = a.rank() - 1;
  const bool transposed = step.attribute<bool>("transpose_b");
  const int summed = transposed ? last : last - 1;
  Layout layout;
  for (const int axis : net::axis_range(0, last - 1)) layout.push_back(step.align(axis));
  step.align({{0, last}, {1, summed}});
  if (!is_softmax(a)) a = step.padder.zeroed(a, {last});
  b = step.padder.zeroed(b, {summed});
  layout.insert(layout.end(), {a.layout[last - 1], b.layout[transposed ? last - 1 : last]});
  // TensorRT-RTX 1.6.1 takes this for the masked attention of a single query, and crashes while building it.
  if (is_softmax(a) && step.padder.has_padding(a.layout[last]) && step.domain().is_one(a.size(-2))) {
    return {{cast(matmul_by_terms(a, b, transposed, DType::Float32), a.dtype), layout}};
  }
  return step.again(layout);
}

}  // namespace

void add_arithmetic_rules(Rules& rules) {
  for (const char* kind : {"constant", "dequantized_constant"}) rules[kind] = constant;
  for (const char* kind : {"identity", "cast", "unary", "activation", "round_to_float8", "round_to_int8"})
    rules[kind] = like_first;
  for (const char* kind : {"elementwise", "select"}) rules[kind] = pointwise;
  rules.insert({{"linspace", counting},
                {"softmax", softmax},
                {"reduce", reduction},
                {"cumulative", cumulative},
                {"top_k", top_k},
                {"matmul", product}});
}

}  // namespace trtcore::padding
