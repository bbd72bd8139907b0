#include "padding/tensors.h"

#include <algorithm>

namespace trtcore::padding {

Tensor along(const Tensor& vector, int axis, int rank) {
  Shape shape(rank, 1);
  shape.at(axis) = vector.size(0);
  return reshape(vector, shape);
}

Axes Padder::padded_axes(const Padded& x, const Axes& axes) const {
  Axes padded;
  std::ranges::copy_if(axes, std::back_inserter(padded), [&](int axis) { return has_padding(x.layout.at(axis)); });
  return padded;
}

Tensor Padder::true_size(const Size& size) {
  if (domain_.is_fixed(size)) return builder().scalar(DType::Int64, size.bounds(domain_.ranges()).low);
  if (const auto found = true_sizes_.find(size.str()); found != true_sizes_.end()) return found->second;
  Tensor sum = size.offset() == 0 ? Tensor{} : true_size(size.offset());
  for (const auto& [coefficient, atoms] : size.terms()) {
    Tensor product = true_atom(*atoms.front()) * coefficient;
    for (std::size_t at = 1; at < atoms.size(); ++at) product = product * true_atom(*atoms[at]);
    sum = sum.present() ? sum + product : product;
  }
  return true_sizes_[size.str()] = sum;
}

Tensor Padder::true_atom(const Size::Atom& atom) {
  if (atom.kind == Size::Kind::Symbol) {
    const auto symbol = std::ranges::find(symbols_, atom.text);
    require(symbol != symbols_.end(), "the engine is not told the size '", atom.text, "'");
    return cast(reshape(narrow(sizes_, 0, symbol - symbols_.begin(), 1), {}), DType::Int64);
  }
  const char* operation = atom.kind == Size::Kind::FloorDiv ? "FLOOR_DIV"
                          : atom.kind == Size::Kind::Min    ? "MIN"
                                                            : "MAX";
  const Tensor first = true_size(atom.operands[0]);
  return elementwise(operation, first, true_size(atom.operands[1]));
}

Tensor Padder::is_true(const Factors& factors) {
  if (const auto found = masks_.find(text(factors)); found != masks_.end()) return found->second;
  const int count = static_cast<int>(factors.size());
  Tensor all;
  for (int at = 0; at < count; ++at) {
    if (domain_.is_fixed(factors[at])) continue;
    const Tensor steps = iota(builder(), factors[at]);
    const Tensor inside = along(steps < true_size(factors[at]), at, count);
    all = all.present() ? all & inside : inside;
  }
  return masks_[text(factors)] = reshape(expand(all, factors), {volume(factors)});
}

Tensor Padder::is_true(const Padded& x, const Axes& axes) {
  Tensor all;
  for (const int axis : padded_axes(x, axes)) {
    const Tensor inside = along(is_true(x.layout[axis]), axis, x.rank());
    all = all.present() ? all & inside : inside;
  }
  return all;
}

Padded Padder::masked(const Padded& x, const Axes& axes, const Tensor& fill) {
  if (padded_axes(x, axes).empty()) return x;
  return {select(is_true(x, axes), x, fill), x.layout};
}

Padded Padder::zeroed(const Padded& x, const Axes& axes) {
  if (padded_axes(x, axes).empty()) return x;
  // TensorRT fuses a product only if the casts and the restated shapes of its operands touch it.
  if (const net::Layer* producer = builder().producer(x); producer != nullptr && !producer->inputs.empty()) {
    const net::Layer layer = *producer;
    std::vector<Tensor> inputs{builder().tensor(layer.inputs.front())};
    const bool restates = layer.kind == "reshape" && layer.inputs.size() == 2 && inputs.front().shape == x.shape;
    if (restates || (layer.kind == "cast" && is_half(inputs.front().dtype))) {
      inputs.front() = zeroed({inputs.front(), x.layout}, axes);
      if (restates) inputs.push_back(builder().tensor(layer.inputs.back()));
      return {builder().add(layer.kind, inputs, layer.attributes, {x.dtype, x.shape}), x.layout};
    }
  }
  return masked(x, axes, like(x, 0));
}

Tensor Padder::places(const Tensor& indices, const Factors& factors) {
  if (!has_padding(factors)) return indices;
  const Tensor wide = cast(indices, DType::Int64);
  Tensor rest = wide;
  Tensor inner;
  Size stride = 1;
  for (std::size_t at = factors.size() - 1; at > 0; --at) {
    const Tensor length = true_size(factors[at]);
    const Tensor outer = rest / length;
    const Tensor digit = rest - outer * length;
    inner = inner.present() ? inner + digit * builder().size(stride) : digit;
    rest = outer;
    stride = stride * factors[at];
  }
  const Tensor place = inner.present() ? rest * builder().size(stride) + inner : rest;
  const Tensor inside = (wide > -1) & (wide < true_size(volume(factors)));
  return select(inside, place, builder().size(volume(factors)));
}

Padded Padder::picked(const Padded& x, int axis, const Tensor& indices, const Factors& factors) {
  Padded result{gather(x, places(indices, x.layout[axis]), axis), x.layout};
  result.layout[axis] = factors;
  return result;
}

Padded Padder::rearranged(const Padded& x, int axis, const Factors& factors) {
  if (x.layout[axis] == factors) return x;
  const int count = static_cast<int>(factors.size());
  Tensor indices;
  for (int at = 0; at < count; ++at) {
    const Tensor steps = along(iota(builder(), factors[at]), at, count);
    indices = at == 0 ? steps : indices * true_size(factors[at]) + steps;
  }
  return picked(x, axis, reshape(indices, {volume(factors)}), factors);
}

Padded Padder::compacted(Padded x, const Axes& axes) {
  for (const int axis : axes) {
    if (x.layout.at(axis).size() > 1) x = rearranged(x, axis, {volume(x.layout[axis])});
  }
  return x;
}

}  // namespace trtcore::padding
