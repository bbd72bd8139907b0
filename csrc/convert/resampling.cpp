#include <algorithm>
#include <array>
#include <bit>
#include <cmath>
#include <ranges>

#include "convert/composed.h"
#include "convert/families.h"
#include "convert/pixels.h"
#include "convert/windows.h"

namespace trtcore::convert {
namespace {

// How one axis is resized.
struct Stretch {
  int axis;
  Size from;
  Size to;
  // The user's scale factor, or 0. Where to / from was rounded it differs from that, and PyTorch samples by it.
  double factor;
  // The distance in the input from one sample to the next, as PyTorch's float32.
  Tensor step;
};

Tensor floating(const Tensor& x) { return cast(x, DType::Float32); }

Tensor floored(const Tensor& x) { return cast(unary("FLOOR", x), DType::Int64); }

// a / b, correctly rounded to float32. The last bit decides which neighbour is the nearest, and a GPU's
// division may miss it, so this divides integers and lets the cast round.
Tensor ratio(net::Builder& builder, const Size& a, const Size& b) {
  if (a.known() && b.known()) {
    return builder.scalar(DType::Float32, static_cast<double>(a.value()) / static_cast<double>(b.value()));
  }
  const int shift = 60 - static_cast<int>(std::bit_width(static_cast<std::uint64_t>(builder.bounds(a).high)));
  const Tensor scaled = builder.size(a) * (std::int64_t{1} << std::max(shift, 0));
  return floating(scaled / builder.size(b)) * std::ldexp(1.0, -std::max(shift, 0));
}

std::vector<double> scale_factors(Op& op, int axes) {
  if (op.has("scale_factors")) return op.reals("scale_factors");
  const std::array<std::string, 3> names{"scales_d", "scales_h", axes == 1 ? "scales" : "scales_w"};
  std::vector<double> factors;
  for (int each = 3 - axes; each < 3; ++each) factors.push_back(op.has(names[each]) ? op.real(names[each]) : 0);
  return factors;
}

// Where a kernel of PyTorch's passes over the scale factor, and samples by the ratio of the sizes.
enum class Shortcut : std::uint8_t { Never, SameShape, SameAxis, SameOrDoubledAxisOfSmallImage };

Size distance(const Size& a, const Size& b) { return max(a - b, b - a); }

// A size that is 0 in the calls that take the shortcut.
Size distance_from(Shortcut shortcut, const Shape& from, const Shape& to, int axis) {
  constexpr int kSmallImage = 128;
  switch (shortcut) {
    case Shortcut::Never:
      return 1;
    case Shortcut::SameAxis:
      return distance(from[axis], to[axis]);
    case Shortcut::SameOrDoubledAxisOfSmallImage:
      return min(distance(from[axis], to[axis]), distance(from[axis] * 2, to[axis])) +
             max(to[2] + to[3] - kSmallImage, 0);
    case Shortcut::SameShape:
      break;
  }
  Size total = 0;
  for (std::size_t each = 2; each < from.size(); ++each) total = total + distance(from[each], to[each]);
  return total;
}

// The axes that change.
std::vector<Stretch> stretches(Op& op, const Tensor& x, bool align_corners, Shortcut shortcut) {
  op.ignore({"output_size"});
  net::Builder& builder = op.builder();
  const std::vector<double> factors = scale_factors(op, x.rank() - 2);
  std::vector<Stretch> result;
  for (int axis = 2; axis < x.rank(); ++axis) {
    const Size& from = x.shape[axis];
    const Size& to = op.shape()[axis];
    const Size gap = distance_from(shortcut, x.shape, op.shape(), axis);
    const double factor = align_corners || gap == 0 ? 0 : std::max(factors[axis - 2], 0.0);
    if (from == to && (factor == 0 || factor == 1)) continue;
    Tensor step = align_corners ? ratio(builder, from - 1, max(to - 1, 1)) : ratio(builder, from, to);
    if (factor > 0) {
      const bool may_differ = factor > 1 && factor < 3 && factor != 2 && !gap.known();
      const Tensor by_factor = builder.scalar(DType::Float32, 1 / factor);
      step = may_differ ? select(builder.size(gap) > 0, by_factor, step) : by_factor;
    }
    result.push_back({axis, from, to, factor, step});
  }
  return result;
}

Shortcut nearest_shortcut(Op& op, bool exact) {
  const bool on_cpu = op.flag("on_cpu");
  if (op.shape().size() != 4 || (on_cpu && exact)) return Shortcut::Never;
  return on_cpu ? Shortcut::SameOrDoubledAxisOfSmallImage : Shortcut::SameAxis;
}

Shortcut filter_shortcut(Op& op, int radius, bool antialias) {
  if (!op.flag("on_cpu")) return antialias ? Shortcut::Never : Shortcut::SameShape;
  return radius == 2 && !antialias && is_float(op.dtype()) ? Shortcut::Never : Shortcut::SameAxis;
}

// Whether PyTorch samples by the ratio of the sizes, as TensorRT does.
bool follows_sizes(const Stretch& stretch) {
  if (stretch.factor == 0) return true;
  if (stretch.from.known() && stretch.to.known()) {
    return stretch.factor * static_cast<double>(stretch.from.value()) == static_cast<double>(stretch.to.value());
  }
  return stretch.factor == std::floor(stretch.factor) && stretch.to == stretch.from * std::llround(stretch.factor);
}

// Whether every element is repeated equally often. A step that float32 rounds down would upset that.
bool repeats(const net::Builder& builder, const Stretch& stretch) {
  const std::int64_t times = builder.bounds(stretch.to).high / builder.bounds(stretch.from).high;
  const auto factor = static_cast<double>(times);
  return stretch.to == stretch.from * times && follows_sizes(stretch) && static_cast<float>(1 / factor) * factor >= 1;
}

Tensor resize_layer(const Tensor& x, const Shape& shape, const std::string& mode, const std::string& coordinates) {
  if (x.shape == shape) return x;
  if (x.rank() > 3) return resize(x, shape, mode, coordinates);
  return squeeze(resize(unsqueeze(x, 2), {shape[0], shape[1], 1, shape[2]}, mode, coordinates), 2);
}

Tensor nearest(Op& op, bool exact) {
  Tensor x = op.tensor(op.has("input") ? "input" : "self");
  const std::vector<Stretch> all = stretches(op, x, false, nearest_shortcut(op, exact));
  if (is_float(x.dtype) && std::ranges::all_of(all, [&](const Stretch& each) { return repeats(op.builder(), each); })) {
    return resize_layer(x, op.shape(), "NEAREST", "ASYMMETRIC");
  }
  for (const Stretch& stretch : all) {
    const Tensor samples = floating(iota(op.builder(), stretch.to));
    const Tensor places = floored((exact ? samples + 0.5 : samples) * stretch.step);
    x = gather(x, clamp_places(places, stretch.from), stretch.axis);
  }
  return x;
}

// The weight of an element at a distance from the sample: linear within a radius of 1, cubic within 2.
Tensor filter(const Tensor& offset, int radius, double sharpness) {
  const Tensor distance = unary("ABS", offset);
  if (radius == 1) return activation("RELU", -distance + 1);
  const Tensor near = (distance * (sharpness + 2) - (sharpness + 3)) * distance * distance + 1;
  const Tensor far = (((distance - 5) * distance + 8) * distance - 4) * sharpness;
  return select(distance < 1, near, select(distance < 2, far, like(far, 0)));
}

Tensor interpolate_axis(const Tensor& x, const Stretch& stretch, int radius) {
  const Tensor source = (floating(column(*x.builder, stretch.to)) + 0.5) * stretch.step - 0.5;
  const Tensor places = floored(source) + (iota(*x.builder, 2 * std::int64_t{radius}) - (radius - 1));
  const Tensor weights = per_window(filter(floating(places) - source, radius, -0.75), x, stretch.axis);
  const Tensor neighbours = gather(x, clamp_places(places, stretch.from), stretch.axis);
  return reduce("SUM", neighbours * weights, {stretch.axis + 1}, false);
}

// The filter widens with the step, and what falls outside the image is left out of it.
Tensor antialias_axis(const Tensor& x, const Stretch& stretch, int radius) {
  net::Builder& builder = *x.builder;
  const Tensor width = elementwise("MAX", stretch.step, like(stretch.step, 1));
  const Size widest = stretch.factor > 0 ? Size(std::llround(std::ceil(1 / stretch.factor)))
                                         : ceil_div(stretch.from, max(stretch.to - 1, 1));
  const Tensor centre = (floating(column(builder, stretch.to)) + 0.5) * stretch.step;
  const Tensor ends = elementwise("MIN", floored(centre + width * radius + 0.5), builder.size(stretch.from));
  const Windows windows = windows_from(floored(centre - width * radius + 0.5), ends, widest * radius * 2 + 1);
  const Tensor raw = filter((floating(windows.places) - centre + 0.5) / width, radius, -0.5);
  const Tensor kept = select(windows.inside, raw, like(raw, 0));
  const Tensor weights = per_window(kept / reduce("SUM", kept, {1}, true), x, stretch.axis);
  return reduce("SUM", unfold(x, stretch.axis, windows, 0) * weights, {stretch.axis + 1}, false);
}

Tensor interpolate(Op& op, int radius, bool antialias) {
  Tensor x = op.tensor(op.has("input") ? "input" : "self");
  const bool align_corners = op.flag("align_corners");
  const std::vector<Stretch> all = stretches(op, x, align_corners, filter_shortcut(op, radius, antialias));
  if (!is_float(x.dtype)) {
    require(op.dtype() == DType::UInt8 && x.rank() == 4, "PyTorch interpolates no integers but uint8 images");
    for (const Stretch& stretch : std::views::reverse(all)) {
      x = interpolate_pixels(x, stretch.axis, stretch.to.value(), stretch.factor, {radius, antialias, align_corners});
    }
    return x;
  }
  if (!antialias && std::ranges::all_of(all, follows_sizes)) {
    return resize_layer(x, op.shape(), radius == 1 ? "LINEAR" : "CUBIC",
                        align_corners ? "ALIGN_CORNERS" : "HALF_PIXEL");
  }
  x = widened(x);
  for (const Stretch& stretch : all) {
    require(!antialias || !align_corners || op.builder().bounds(stretch.to).low > 1,
            "with antialias and align_corners, PyTorch's result for a single pixel follows no formula");
    x = antialias ? antialias_axis(x, stretch, radius) : interpolate_axis(x, stretch, radius);
  }
  return x;
}

Tensor sample_grid(Op& op) {
  static const std::array<std::string, 3> modes{"LINEAR", "NEAREST", "CUBIC"};
  static const std::array<std::string, 3> outside{"FILL", "CLAMP", "REFLECT"};
  // Half precision cannot tell neighbouring pixels of a large image apart.
  return grid_sample(widened(op.tensor("input")), widened(op.tensor("grid")),
                     modes.at(op.integer("interpolation_mode")), outside.at(op.integer("padding_mode")),
                     op.flag("align_corners"));
}

}  // namespace

void add_resampling(Registry& registry) {
  const auto add = [&](const std::string& name, const Converter& converter) {
    registry.add({name, name + ".vec"}, converter);
  };
  for (const int axes : {1, 2, 3}) {
    add(text("upsample_nearest", axes, "d"), [](Op& op) { return nearest(op, false); });
    add(text("_upsample_nearest_exact", axes, "d"), [](Op& op) { return nearest(op, true); });
  }
  for (const char* name : {"upsample_linear1d", "upsample_bilinear2d", "upsample_trilinear3d"}) {
    add(name, [](Op& op) { return interpolate(op, 1, false); });
  }
  add("upsample_bicubic2d", [](Op& op) { return interpolate(op, 2, false); });
  add("_upsample_bilinear2d_aa", [](Op& op) { return interpolate(op, 1, true); });
  add("_upsample_bicubic2d_aa", [](Op& op) { return interpolate(op, 2, true); });
  registry.add({"grid_sampler_2d", "grid_sampler_3d"}, sample_grid);
}

}  // namespace trtcore::convert
