#include "graph/large_constants.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "graph/patterns.h"

namespace trtcore::graph {
namespace {

using Names = std::set<std::string_view>;

// Whether its results are small, or as infinite as in float32, however large its operands.
bool is_bounded(const Node& node) {
  static const Names bounded{"_softmax",
                             "argmax",
                             "argmin",
                             "atan",
                             "cos",
                             "erf",
                             "erfc",
                             "exp",
                             "fmod",
                             "hardsigmoid",
                             "log",
                             "log1p",
                             "native_group_norm",
                             "native_layer_norm",
                             "reciprocal",
                             "remainder",
                             "rsqrt",
                             "sigmoid",
                             "sign",
                             "sin",
                             "tanh"};
  return bounded.contains(family(node));
}

// Whether the argument only chooses among elements, gives a shape, or divides.
bool stays_out(const Node& node, std::string_view name) {
  static const Names choosing{"attn_mask", "index", "indices"};
  return choosing.contains(name) || (name == "other" && family(node) == "div") ||
         (name == "self" && family(node).ends_with("_like"));
}

// Whether its constants are limits or statistics, which show in its results on the examples or never.
bool hides_constants(const Node& node) {
  static const Names hiding{"_native_batch_norm_legit_no_training", "clamp", "hardtanh", "maximum", "minimum", "pow"};
  return hiding.contains(family(node));
}

class Follower {
 public:
  Follower(const Graph& graph, const std::map<int, double>& peaks, double limit)
      : graph_(graph), producers_(graph), peaks_(peaks), limit_(limit) {}

  void visit(const Node& node) {
    if (is_bounded(node) || is_clamped(node)) return;
    const bool with_constants = !hides_constants(node) && !is_plain_scaling(node) && !replaces_infinity(node);
    for (const int output : node.outputs) {
      const DType dtype = graph_.values[output].dtype;
      if (dtype == DType::Bool) continue;
      double largest = 0;
      for (const auto& [name, argument] : node.arguments) {
        if (!stays_out(node, name)) largest = std::max(largest, reach(name, argument, with_constants, dtype));
      }
      if (largest > limit_) reached_[output] = largest;
    }
  }

  const std::map<int, double>& reached() const { return reached_; }

 private:
  double peak(int id) const { return peaks_.contains(id) ? peaks_.at(id) : 0; }

  double reach(std::string_view name, const Argument& argument, bool with_constants, DType result) const {
    if (const auto* list = std::get_if<Argument::List>(&argument.value)) {
      double largest = 0;
      for (const Argument& item : *list) largest = std::max(largest, reach({}, item, with_constants, result));
      return largest;
    }
    const auto* ref = std::get_if<ValueRef>(&argument.value);
    if (ref == nullptr) return with_constants ? magnitude(name, argument) : 0;
    const Value& value = graph_.values[ref->id];
    // The integers that floats give are places, as those of a sort are.
    if (is_float(value.dtype) && !is_float(result)) return 0;
    if (!value.constant) return reached_.contains(ref->id) ? reached_.at(ref->id) : 0;
    if (!with_constants || value.dtype == DType::Bool) return 0;
    const bool is_lone_integer = !is_float(value.dtype) && value.constant->count() == 1;
    return is_lone_integer ? std::abs(value.constant->at(0).real()) : peak(ref->id);
  }

  bool is_clamped(const Node& node) const {
    if (family(node) != "clamp" && family(node) != "hardtanh") return false;
    return std::ranges::count_if(node.arguments, [&](const auto& each) {
             const double size = magnitude(each.first, each.second);
             const auto* real = std::get_if<double>(&each.second.value);
             return (size > 0 && size <= limit_) || is_integer(each.second, 0) || (real != nullptr && *real == 0);
           }) == 2;
  }

  // A product that was neither zero nor large on the examples has small values on its other side, and not a mask.
  bool is_plain_scaling(const Node& node) const {
    return family(node) == "mul" && peak(node.outputs.front()) > 0 && peak(node.outputs.front()) <= limit_;
  }

  // As nan_to_num does. Its constant shows only where a value has overflowed already.
  bool replaces_infinity(const Node& node) const {
    const Node* test = producers_.of(node.operand("condition"), "aten.eq.Scalar");
    const auto* number = test != nullptr ? std::get_if<double>(&test->argument("other")->value) : nullptr;
    return number != nullptr && std::isinf(*number);
  }

  const Graph& graph_;
  Producers producers_;
  const std::map<int, double>& peaks_;
  double limit_;
  std::map<int, double> reached_;
};

}  // namespace

std::map<int, double> follow_large_constants(const Graph& graph, const std::map<int, double>& peaks, double limit) {
  Follower follower(graph, peaks, limit);
  for (const Node& node : graph.nodes) follower.visit(node);
  return follower.reached();
}

double magnitude(std::string_view name, const Argument& argument) {
  static const Names elements{"alpha", "fill_value", "max", "max_val", "min", "min_val", "other", "s", "self", "value"};
  if (const auto* real = std::get_if<double>(&argument.value)) return std::isfinite(*real) ? std::abs(*real) : 0;
  const auto* whole = std::get_if<Size>(&argument.value);
  return whole != nullptr && whole->known() && elements.contains(name) ? std::abs(static_cast<double>(whole->value()))
                                                                       : 0;
}

std::string_view family(const Node& node) {
  const std::string_view name = std::string_view(node.op).substr(node.op.find('.') + 1);
  return name.substr(0, name.find('.'));
}

}  // namespace trtcore::graph
