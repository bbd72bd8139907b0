// The rules for the layers of network/neural.cpp.
#include "network/rules.h"
#include "padding/rules.h"

namespace trtcore::padding {
namespace {

using Results = std::vector<Padded>;

// A window that reaches past the true end must find there what it would find past the tensor's end.
Results sliding(Step& step) {
  Padded& x = step.inputs.front();
  const Axes spatial = net::axis_range(2, x.rank());
  const bool pools = step.layer.kind == "pooling";
  const bool spreads = step.layer.kind == "deconvolution";
  Axes mixed;
  for (const int axis : spatial) {
    const bool is_wide = step.attribute<Ints>("size")[axis - 2] > 1 || step.attribute<Ints>("pad_after")[axis - 2] > 0;
    if (is_wide || spreads) mixed.push_back(axis);
  }
  x = step.padder.compacted(x, spatial);
  const bool takes_maximum = pools && step.attribute<std::string>("type") == "MAX";
  x = step.padder.masked(x, mixed, neutral(takes_maximum ? "MAX" : "SUM", x));
  Layout layout = plain_layout({step.shape().begin() + 2, step.shape().end()}, step.domain());
  layout.insert(layout.begin(), {x.layout[0], pools ? x.layout[1] : Factors{step.shape()[1]}});
  return step.again(layout);
}

Results normalization(Step& step) {
  const Padded& x = step.inputs.front();
  const Axes axes = step.axes("axes");
  for (const int axis : net::axis_range(0, x.rank())) step.align(axis);
  if (step.padder.padded_axes(x, axes).empty()) return step.again(x.layout);
  const auto wide = [](const Tensor& each) { return cast(each, DType::Float32); };
  const Tensor centred = wide(x) - true_mean(step.padder, x, axes, true);
  const Tensor variance = true_mean(step.padder, {centred * centred, x.layout}, axes, true);
  const Tensor normal = centred / unary("SQRT", variance + step.attribute<double>("epsilon"));
  const Tensor scaled = normal * wide(step.inputs[1]);
  return {{cast(scaled + wide(step.inputs[2]), x.dtype), x.layout}};
}

Results group_normalization(Step& step) {
  const Padded& x = step.inputs.front();
  if (step.padder.padded_axes(x, {2, 3}).empty()) return step.again(x.layout);
  const auto wide = [](const Tensor& each) { return cast(each, DType::Float32); };
  const auto group_mean = [&](const Padded& each) {
    const Tensor channels = true_mean(step.padder, each, {2, 3}, true);
    const std::int64_t groups = step.attribute<std::int64_t>("groups");
    const Shape grouped{x.size(0), groups, x.size(1).value() / groups};
    return reshape(expand(reduce("AVG", reshape(channels, grouped), {2}, true), grouped), channels.shape);
  };
  const Tensor centred = wide(x) - group_mean(x);
  const Tensor normal =
      centred / unary("SQRT", group_mean({centred * centred, x.layout}) + step.attribute<double>("epsilon"));
  const Tensor scaled = normal * wide(step.inputs[1]);
  return {{cast(scaled + wide(step.inputs[2]), x.dtype), x.layout}};
}

// The scale follows from the two shapes, so the bucket has the call's only if it is a whole number.
Results resizing(Step& step) {
  Padder& padder = step.padder;
  Padded& x = step.inputs.front();
  const bool blends = step.attribute<std::string>("mode") != "NEAREST";
  // Even a neighbour with no weight would pass on a NaN.
  if (blends) x = padder.zeroed(x, net::axis_range(0, x.rank()));
  Layout layout = x.layout;
  for (const int axis : net::axis_range(0, x.rank())) {
    const Size from = x.size(axis);
    const Size& to = step.shape()[axis];
    if (from == to) continue;
    layout[axis] = plain_layout({to}, step.domain()).front();
    if (step.domain().is_fixed(from) && step.domain().is_fixed(to)) continue;
    const std::int64_t scale = padder.builder().bounds(to).high / padder.builder().bounds(from).high;
    require(step.domain().are_same(from * scale, to) && step.attribute<std::string>("coordinates") != "ALIGN_CORNERS",
            "its scale depends on the size");
    // Past the end, a blend reads the last element again.
    const Tensor steps = iota(padder.builder(), from);
    x = blends ? padder.picked(x, axis, elementwise("MIN", steps, padder.true_size(from - 1)), {from})
               : padder.compacted(x, {axis});
  }
  step.inputs.back() = {padder.builder().sizes(step.shape()), {}};
  return step.again(layout);
}

Results sampling(Step& step) {
  const Padded& x = step.inputs.front();
  Padded& grid = step.inputs.back();
  require(step.padder.padded_axes(x, net::axis_range(2, x.rank())).empty(), "it samples an image whose size changes");
  Layout layout{step.align(0), x.layout[1]};
  layout.insert(layout.end(), grid.layout.begin() + 1, grid.layout.end() - 1);
  grid = step.padder.zeroed(grid, net::axis_range(0, grid.rank()));
  return step.again(layout);
}

// The keys in the padding are hidden by the mask. A kernel adds that to their scores and multiplies their values by
// zero, so both must also be finite.
Results attention(Step& step) {
  constexpr int kQuery = 0, kKey = 1, kValue = 2, kMask = 3;  // NOLINT(readability-isolate-declaration)
  constexpr int kLength = 2;
  constexpr int kKeysOfMask = 3;
  Padder& padder = step.padder;
  const Padded& query = step.inputs[kQuery];
  Padded& key = step.inputs[kKey];
  Padded& value = step.inputs[kValue];
  Padded& mask = step.inputs[kMask];
  const bool causal = step.attribute<bool>("causal");
  require(step.domain().is_fixed(query.size(-1)), "the size of its heads changes");
  step.align(0);
  if (causal) {
    for (const int input : {kQuery, kKey, kValue}) step.inputs[input] = padder.compacted(step.inputs[input], {kLength});
  }
  step.align({{kQuery, kLength}, {kMask, kLength}});
  step.align({{kKey, kLength}, {kValue, kLength}, {kMask, kKeysOfMask}});
  if (!padder.has_padding(key.layout[kLength])) return step.again(query.layout);

  key = padder.zeroed(key, {kLength});
  value = padder.zeroed(value, {kLength});
  if (causal) {
    // The padding then lies in the future of every true query.
    require(step.domain().are_same(query.size(kLength), key.size(kLength)), "it is causal between different lengths");
    return step.again(query.layout);
  }
  const Tensor is_key = transpose(padder.is_true(key, {kLength}), kLength, kKeysOfMask);
  const Tensor bias = mask.present() ? hidden(mask, is_key) : hiding_bias(is_key, query.dtype);
  // With zeroed keys and a mask, TensorRT-RTX 1.6.1 crashes while building the attention of a single query.
  Shape shape = query.shape;
  if (step.domain().is_one(shape[kLength])) shape[kLength] = 2;
  const Tensor square = expand(bias, {bias.size(0), bias.size(1), shape[kLength], key.size(kLength)});
  const Tensor result = net::attention(expand(query, shape), key, value, square, false);
  return {{narrow(result, kLength, 0, query.size(kLength)), query.layout}};
}

Results rotation(Step& step) {
  require(step.domain().is_fixed(step.inputs.front().size(-1)), "the size of its heads changes");
  step.align(0);
  step.align({{0, 2}, {1, 1}, {2, 1}});
  return step.again(step.inputs.front().layout);
}

}  // namespace

void add_neural_rules(Rules& rules) {
  for (const char* kind : {"convolution", "deconvolution", "pooling"}) rules[kind] = sliding;
  for (const char* kind : {"grid_sample", "grid_sample_3d"}) rules[kind] = sampling;
  rules.insert({{"normalization", normalization},
                {"group_normalization", group_normalization},
                {"resize", resizing},
                {"attention", attention},
                {"rotary_embedding", rotation}});
}

}  // namespace trtcore::padding
