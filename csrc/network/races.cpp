#include "network/races.h"

#include <functional>
#include <limits>
#include <set>

#include "network/rules.h"
#include "network/workarounds.h"

namespace trtcore::net::workaround {
namespace {

bool tests_for_nan(const Builder& builder, int condition) {
  const Layer* layer = builder.producer({nullptr, condition, DType::Bool, {}});
  return layer != nullptr && layer->kind == "unary" && layer->attributes.at("operation") == Attribute("ISNAN");
}

// The layers that TensorRT may fuse into the kernel before them.
bool joins_kernel(const Builder& builder, const Layer& layer) {
  if (layer.kind == "select" && tests_for_nan(builder, layer.inputs.front())) return false;
  return one_of(layer.kind, {"activation", "cast", "elementwise", "identity", "reshape", "select", "unary"});
}

// The layers that may need no kernel of their own.
bool may_vanish(const Builder& builder, const Layer& layer) {
  return joins_kernel(builder, layer) || one_of(layer.kind, {"concat", "permute", "slice"});
}

bool starts_early(Builder& builder, const Layer& layer) {
  if (layer.kind != "matmul") return one_of(layer.kind, {"convolution", "deconvolution"});
  return !is_thin(builder.tensor(layer.inputs[0]).shape, builder.tensor(layer.inputs[1]).shape,
                  std::get<bool>(layer.attributes.at("transpose_b")));
}

// Visits the layers that a tensor comes from, the latest first. It goes on past each for which `visit` says so.
void walk_back(const Tensor& x, const std::function<bool(const Layer&)>& visit) {
  for (std::set<int> waiting{x.id}; !waiting.empty();) {
    const int latest = waiting.extract(std::prev(waiting.end())).value();
    const Layer* layer = latest == kAbsent ? nullptr : x.builder->producer({x.builder, latest, x.dtype, {}});
    if (layer != nullptr && visit(*layer)) waiting.insert(layer->inputs.begin(), layer->inputs.end());
  }
}

// The result of the latest such kernel from which only layers of one sort lead to x, or kAbsent. The earlier ones
// have been kept apart from it already.
int kernel_behind(const Tensor& x, bool (*is_passed)(const Builder&, const Layer&)) {
  int found = kAbsent;
  walk_back(x, [&](const Layer& layer) {
    if (found == kAbsent && starts_early(*x.builder, layer)) found = layer.outputs.front();
    return found == kAbsent && is_passed(*x.builder, layer);
  });
  return found;
}

// Whether x is computed from the elements of that tensor.
bool comes_from(const Tensor& x, int earliest) {
  bool found = false;
  walk_back(x, [&](const Layer& layer) {
    found |= layer.outputs.front() == earliest;
    return !found && layer.outputs.front() > earliest && layer.kind != "shape";
  });
  return found;
}

// Whether some other kernel must run after the one that gives `first`, and before the one that gives `last`.
bool has_kernel_between(Builder& builder, int first, int last) {
  bool found = false;
  walk_back(builder.tensor(last), [&](const Layer& layer) {
    const int result = layer.outputs.front();
    if (found || result <= first || layer.kind == "shape") return false;
    if (result == last || may_vanish(builder, layer)) return true;
    found = comes_from(builder.tensor(result), first);
    return false;
  });
  return found;
}

// The floats again. TensorRT fuses a test for NaN into no convolution or product, but into any other kernel for free.
Tensor in_ordinary_kernel(const Tensor& x) {
  const Tensor nan = with_rank(like(x, std::numeric_limits<double>::quiet_NaN()), x.rank());
  return x.builder->add("select", {unary("ISNAN", x), nan, x}, {}, {x.dtype, x.shape});
}

// `operand` again, safe to read in the kernel that gives `other`.
Tensor finished_before(const Tensor& operand, const Tensor& other, const Shape& result) {
  if (!is_float(operand.dtype) || volume(other.shape) != volume(result)) return operand;
  const int writer = kernel_behind(operand, may_vanish);
  const int reader = writer == kAbsent ? kAbsent : kernel_behind(other, joins_kernel);
  if (reader == kAbsent || reader == writer) return operand;
  Builder& builder = *operand.builder;
  const bool is_ordered = comes_from(operand, reader) || has_kernel_between(builder, writer, reader);
  return is_ordered ? operand : in_ordinary_kernel(operand);
}

}  // namespace

std::pair<Tensor, Tensor> without_race(const Tensor& a, const Tensor& b, const Shape& result) {
  // The later kernel keeps the layer.
  if (a.id > b.id) {
    const auto [second, first] = without_race(b, a, result);
    return {first, second};
  }
  const Tensor first = finished_before(a, b, result);
  return {first, finished_before(b, first, result)};
}

Tensor bias_without_race(const Tensor& bias) {
  return bias.present() && kernel_behind(bias, may_vanish) != kAbsent ? in_ordinary_kernel(bias) : bias;
}

}  // namespace trtcore::net::workaround
