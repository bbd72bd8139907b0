// The rules for the layers of network/movement.cpp.
#include <algorithm>

#include "network/rules.h"
#include "padding/rules.h"

namespace trtcore::padding {
namespace {

using Results = std::vector<Padded>;

// Every rule states the shapes of its own layers, so what else reads a shape wants the true one.
Results true_shape(Step& step) {
  std::vector<Tensor> sizes;
  for (const Size& size : step.inputs.front().shape) sizes.push_back(reshape(step.padder.true_size(size), {1}));
  return {{concat(sizes, 0), plain_layout(step.shape(), step.domain())}};
}

Results reshaping(Step& step) {
  Padded& x = step.inputs.front();
  const Shape& shape = step.shape();
  auto layout = reshaped(x.layout, shape, step.domain());
  if (!layout) {
    // The elements move, in whole rows if the last axis stays as it is.
    const bool keeps_rows = x.shape.back() == shape.back() && x.layout.back().size() == 1;
    const int kept = keeps_rows ? 1 : 0;
    layout = plain_layout(shape, step.domain());
    const Factors from = merged({x.layout.begin(), x.layout.end() - kept}, step.domain());
    const Size row = keeps_rows ? shape.back() : 1;
    const Padded rows{reshape(x, {volume(from), row}), {from, {row}}};
    x = step.padder.rearranged(rows, 0, merged({layout->begin(), layout->end() - kept}, step.domain()));
  }
  if (step.inputs.size() > 1) step.inputs.back() = {step.padder.builder().sizes(shape), {}};
  return step.again(*layout);
}

Results permutation(Step& step) {
  Layout layout;
  for (const int axis : step.axes("order")) layout.push_back(step.inputs.front().layout[axis]);
  return step.again(layout);
}

// The indices that a slice of this mode reads in the place of those that lie outside an axis.
Tensor brought_inside(const Tensor& indices, const Tensor& length, const std::string& mode) {
  const auto modulo = [](const Tensor& a, const Tensor& b) { return a - elementwise("FLOOR_DIV", a, b) * b; };
  if (mode == "WRAP") return modulo(indices, length);
  if (mode == "CLAMP") return elementwise("MAX", elementwise("MIN", indices, length - 1), like(indices, 0));
  if (mode != "REFLECT") return indices;
  const Tensor period = elementwise("MAX", length * 2 - 2, like(length, 1));
  const Tensor place = modulo(indices, period);
  return elementwise("MIN", place, period - place);
}

Results slicing(Step& step) {
  Padder& padder = step.padder;
  Padded x = step.inputs.front();
  const Padded& fill = step.inputs.back();
  const auto& mode = step.attribute<std::string>("mode");
  Shape start = step.stated.of(step.layer, "start", 1);
  Shape stride = step.stated.of(step.layer, "stride", 3);
  Shape size = step.shape();
  Layout layout = x.layout;
  for (const int axis : net::axis_range(0, x.rank())) {
    if (start[axis] == 0 && stride[axis] == 1 && size[axis] == x.size(axis)) continue;
    layout[axis] = plain_layout({size[axis]}, step.domain()).front();
    if (step.domain().is_fixed(start[axis]) && step.domain().is_fixed(stride[axis])) {
      // The bucket's slice reads the same places, which differ from the call's only past the true end.
      if (!padder.has_padding(x.layout[axis])) continue;
      if (x.layout[axis].size() == 1 && net::one_of(mode, {"STRICT_BOUNDS", "FILL"})) {
        if (mode == "FILL") x = padder.masked(x, {axis}, fill);
        continue;
      }
    }
    const Tensor length = padder.true_size(x.size(axis));
    const Tensor steps = iota(padder.builder(), size[axis]) * padder.true_size(stride[axis]);
    const Tensor indices = steps + padder.true_size(start[axis]);
    x = padder.picked(x, axis, brought_inside(indices, length, mode), layout[axis]);
    if (mode == "FILL") x = {select(along((indices > -1) & (indices < length), axis, x.rank()), x, fill), x.layout};
    start[axis] = 0;
    stride[axis] = 1;
  }
  return {{slice(x, start, size, stride, mode, fill), layout}};
}

Results concatenation(Step& step) {
  Padder& padder = step.padder;
  const int axis = step.axis();
  Layout layout;
  for (const int other : net::axis_range(0, step.inputs.front().rank())) {
    layout.push_back(other == axis ? Factors{step.shape()[axis]} : step.align(other));
  }
  for (Padded& part : step.inputs) part = padder.compacted(part, {axis});
  const Padded joined = step.again(layout).front();

  // The true elements of each part must follow those of the part before, over its padding.
  Tensor steps;
  Tensor indices;
  Size end = 0;
  for (std::size_t part = 0; part + 1 < step.inputs.size(); ++part) {
    const Size& length = step.inputs[part].size(axis);
    end = end + length;
    if (step.domain().is_fixed(length)) continue;
    if (!steps.present()) indices = steps = iota(padder.builder(), joined.size(axis));
    const Tensor true_length = padder.true_size(length);
    const Tensor skipping = indices + (padder.builder().size(length) - true_length);
    indices = select(steps < padder.true_size(end), indices, skipping);
  }
  return {indices.present() ? Padded{gather(joined, indices, axis), layout} : joined};
}

// Makes the second input say where in the first one's axis its indices lie.
void locate(Step& step) {
  // Along an axis of known length, an index may also be negative.
  if (step.inputs.front().size(step.axis()).known()) return;
  Padded& indices = step.inputs[1];
  indices = {step.padder.places(indices, step.inputs.front().layout[step.axis()]), indices.layout};
}

Results gathering(Step& step) {
  locate(step);
  const Layout& picks = step.inputs[1].layout;
  Layout layout = step.inputs.front().layout;
  layout.insert(layout.erase(layout.begin() + step.axis()), picks.begin(), picks.end());
  return step.again(layout);
}

Results gathering_elements(Step& step) {
  for (const int axis : net::axis_range(0, step.inputs.front().rank())) {
    if (axis != step.axis()) step.align(axis);
  }
  locate(step);
  return step.again(step.inputs[1].layout);
}

// The padding of the indices is sent to one more place along the axis, which is then cut off.
Results scattering(Step& step) {
  Padder& padder = step.padder;
  for (Padded& input : step.inputs) input = padder.compacted(input);
  const Padded& x = step.inputs[0];
  const Padded& indices = step.inputs[1];
  const Axes all = net::axis_range(0, indices.rank());
  if (padder.padded_axes(indices, all).empty()) return step.again(x.layout);

  const bool by_elements = step.layer.kind == "scatter_elements";
  const int axis = by_elements ? step.axis() : 0;
  Shape spare{x.size(axis)};
  if (!by_elements) spare.resize(indices.size(-1).value(), 0);
  const Tensor inside = padder.is_true(indices, all);
  const Tensor safe = select(inside, indices, cast(padder.builder().sizes(spare), indices.dtype));
  const Tensor longer = net::concat({x, narrow(x, axis, 0, 1)}, axis);
  const Tensor written =
      by_elements ? scatter_elements(longer, safe, step.inputs[2], axis) : scatter_nd(longer, safe, step.inputs[2]);
  return {{narrow(written, axis, 0, x.size(axis)), x.layout}};
}

}  // namespace

void add_movement_rules(Rules& rules) {
  rules.insert({{"shape", true_shape},
                {"reshape", reshaping},
                {"permute", permutation},
                {"slice", slicing},
                {"concat", concatenation},
                {"gather", gathering},
                {"gather_elements", gathering_elements},
                {"scatter_elements", scattering},
                {"scatter_nd", scattering}});
}

}  // namespace trtcore::padding
