#include "graph/value_ranges.h"

#include <algorithm>
#include <limits>

namespace trtcore::graph {
namespace {

using End = std::optional<Size>;

// An end further out is forgotten, so that neither the engine's arithmetic nor that on ends can wrap.
constexpr std::int64_t kFurthest = std::numeric_limits<std::int32_t>::max();
constexpr std::size_t kLongestEnd = 200;
constexpr std::int64_t kLargestScanned = 1 << 22;

bool is_whole(DType dtype) { return dtype == DType::Bool || is_integer(dtype); }

Interval limits(DType dtype) {
  if (dtype == DType::Bool) return {0, 1};
  if (dtype == DType::UInt8) return {0, 255};
  if (item_size(dtype) >= 4) return {-kFurthest, kFurthest};
  const std::int64_t half = std::int64_t{1} << ((item_size(dtype) * 8) - 1);
  return {-half, half - 1};
}

ValueRange of_type(DType dtype) {
  if (!is_whole(dtype) || item_size(dtype) >= 4) return {};
  return {limits(dtype).low, limits(dtype).high};
}

ValueRange of_constant(const Weights& weights) {
  if (weights.count() == 0 || weights.count() > kLargestScanned) return {};
  Interval seen{weights.at(0).integer(), weights.at(0).integer()};
  for (std::int64_t at = 1; at < weights.count(); ++at) {
    const std::int64_t element = weights.at(at).integer();
    seen = {std::min(seen.low, element), std::max(seen.high, element)};
  }
  return {seen.low, seen.high};
}

bool is_one_of(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

class Finder {
 public:
  explicit Finder(Graph& graph) : graph_(graph) {}

  void find() {
    for (Value& value : graph_.values) {
      const bool scanned = value.constant && is_whole(value.dtype) && value.dtype != DType::Bool;
      value.range = scanned ? held_by(value.dtype, of_constant(*value.constant)) : of_type(value.dtype);
    }
    for (const Node& node : graph_.nodes) {
      if (!node.op.starts_with("aten.")) continue;
      for (std::size_t output = 0; output < node.outputs.size(); ++output) {
        Value& value = graph_.values[node.outputs[output]];
        if (is_whole(value.dtype)) value.range = held_by(value.dtype, of_result(node, output));
      }
    }
  }

 private:
  bool is_at_most(const Size& a, const Size& b) const { return (b - a).bounds(graph_.ranges).low >= 0; }
  Size least(const Size& a, const Size& b) const { return is_at_most(a, b) ? a : is_at_most(b, a) ? b : min(a, b); }
  Size most(const Size& a, const Size& b) const { return is_at_most(a, b) ? b : is_at_most(b, a) ? a : max(a, b); }
  bool starts_at(const ValueRange& range, std::int64_t low) const { return range.low && is_at_most(low, *range.low); }

  bool fits(const End& end, Interval room) const {
    if (!end || end->str().size() > kLongestEnd) return false;
    const Interval bounds = end->bounds(graph_.ranges);
    return bounds.low >= room.low && bounds.high <= room.high;
  }

  // What is left of a range in a type that may wrap it. One end alone says nothing once the other may have wrapped.
  ValueRange held_by(DType dtype, const ValueRange& range) const {
    const bool low = fits(range.low, limits(dtype));
    const bool high = fits(range.high, limits(dtype));
    const bool is_open = dtype == DType::Int64 && (low || !range.low) && (high || !range.high);
    return (low && high) || is_open ? range : of_type(dtype);
  }

  ValueRange of(const Argument& argument) const {
    if (const auto* ref = std::get_if<ValueRef>(&argument.value)) return graph_.values[ref->id].range;
    if (const auto* size = std::get_if<Size>(&argument.value)) return held_by(DType::Int64, {*size, *size});
    if (const auto* flag = std::get_if<bool>(&argument.value)) return {Size(*flag ? 1 : 0), Size(*flag ? 1 : 0)};
    const auto* list = std::get_if<Argument::List>(&argument.value);
    if (list == nullptr || list->empty()) return {};
    ValueRange all = of(list->front());
    for (const Argument& item : *list) all = either(all, of(item));
    return all;
  }

  ValueRange of(const Node& node, std::string_view name, const ValueRange& otherwise = {}) const {
    return is_given(node, name) ? of(*node.argument(name)) : otherwise;
  }

  static bool is_given(const Node& node, std::string_view name) {
    const Argument* argument = node.argument(name);
    return argument != nullptr && !std::holds_alternative<std::monostate>(argument->value);
  }

  ValueRange either(const ValueRange& a, const ValueRange& b) const {
    return {a.low && b.low ? End(least(*a.low, *b.low)) : End(),
            a.high && b.high ? End(most(*a.high, *b.high)) : End()};
  }

  ValueRange larger(const ValueRange& a, const ValueRange& b) const {
    return {a.low && b.low ? End(most(*a.low, *b.low)) : a.low ? a.low : b.low, either(a, b).high};
  }

  ValueRange smaller(const ValueRange& a, const ValueRange& b) const {
    return {either(a, b).low, a.high && b.high ? End(least(*a.high, *b.high)) : a.high ? a.high : b.high};
  }

  static ValueRange sum(const ValueRange& a, const ValueRange& b) {
    if (!a.low || !a.high || !b.low || !b.high) return {};
    return {*a.low + *b.low, *a.high + *b.high};
  }

  static ValueRange negated(const ValueRange& a) {
    return a.low && a.high ? ValueRange{-*a.high, -*a.low} : ValueRange{};
  }

  ValueRange product(const ValueRange& a, const ValueRange& b) const {
    if (!a.low || !a.high || !b.low || !b.high) return {};
    if (starts_at(a, 0) && starts_at(b, 0)) return {*a.low * *b.low, *a.high * *b.high};
    ValueRange corners{*a.low * *b.low, *a.low * *b.low};
    for (const Size& corner : {*a.low * *b.high, *a.high * *b.low, *a.high * *b.high}) {
      corners = either(corners, {corner, corner});
    }
    return corners;
  }

  // How many elements of `self` lie along the node's one axis, or else in all.
  End length(const Node& node) const {
    const int self = node.operand("self");
    if (self == kNoValue || !graph_.values[self].obstacle.empty()) return {};
    const Shape& shape = graph_.values[self].shape;
    const Size* axis = is_given(node, "dim") ? std::get_if<Size>(&node.argument("dim")->value) : nullptr;
    if (axis == nullptr || !axis->known() || shape.empty()) return volume(shape);
    return shape.at(axis->value() < 0 ? axis->value() + std::ssize(shape) : axis->value());
  }

  ValueRange of_result(const Node& node, std::size_t output) const {
    const std::string_view qualified = std::string_view(node.op).substr(std::string_view("aten.").size());
    const std::string_view name = qualified.substr(0, qualified.find('.'));
    ValueRange self = of(node, "self");
    const ValueRange zero{Size(0), Size(0)};
    const bool ranks = is_one_of(name, {"topk", "sort", "max", "min", "cummax", "cummin"}) && !is_given(node, "other");
    if ((ranks && output == 1) || is_one_of(name, {"argmax", "argmin"})) {
      const End count = length(node);
      return {Size(0), count ? End(*count - 1) : End()};
    }
    if (ranks || is_one_of(name, {"alias", "amax", "amin", "clone", "detach", "diagonal", "expand", "flip", "permute",
                                  "repeat", "select", "slice", "split_with_sizes", "squeeze", "_to_copy", "unfold",
                                  "_unsafe_view", "unsqueeze"})) {
      return self;
    }
    if (qualified == "view") return self;
    // An index that is refused gives 0.
    if (is_one_of(name, {"gather", "index", "index_select"})) return either(self, zero);
    if (name == "cat") return of(node, "tensors");
    if (name == "where") return either(self, of(node, "other"));
    if (name == "masked_fill") return either(self, of(node, "value"));
    if (name == "full" || name == "full_like") return of(node, "fill_value");
    if (name == "scalar_tensor") return of(node, "s");
    if (graph_.values[node.outputs[output]].dtype != DType::Bool) return of_arithmetic(node, name, self);
    return is_true(node, name, self) ? ValueRange{Size(1), Size(1)} : ValueRange{};
  }

  // Whether every element of a bool result is certain to be true, as the condition of an assertion may be.
  bool is_true(const Node& node, std::string_view name, const ValueRange& self) const {
    const ValueRange other = of(node, "other");
    if (name == "all") return starts_at(self, 1);
    if (name == "logical_and" || name == "bitwise_and") return starts_at(self, 1) && starts_at(other, 1);
    // Beside a narrower type, a number may wrap before it is compared.
    if (!is_one_of(name, {"lt", "le", "gt", "ge"}) || graph_.values[node.operand("self")].dtype != DType::Int64)
      return false;
    const End& below = name.starts_with('l') ? self.high : other.high;
    const End& above = name.starts_with('l') ? other.low : self.low;
    return below && above && is_at_most(*below + (name.ends_with('t') ? 1 : 0), *above);
  }

  ValueRange of_arithmetic(const Node& node, std::string_view name, const ValueRange& self) const {
    const ValueRange other = of(node, "other");
    const ValueRange one{Size(1), Size(1)};
    if (name == "arange") {
      const ValueRange end = of(node, "end");
      if (!starts_at(of(node, "step", one), 1) || !end.high) return {};
      return {of(node, "start", {Size(0), Size(0)}).low, *end.high - 1};
    }
    if (name == "clamp") {
      const ValueRange raised = is_given(node, "min") ? larger(self, of(node, "min")) : self;
      return is_given(node, "max") ? smaller(raised, of(node, "max")) : raised;
    }
    if (name == "maximum") return larger(self, other);
    if (name == "minimum") return smaller(self, other);
    if (name == "neg") return negated(self);
    if (name == "abs")
      return self.low && self.high ? larger(larger(self, negated(self)), {Size(0), Size(0)}) : ValueRange{};
    if (name == "mul") return product(self, other);
    if (name == "add" || name == "sub") {
      const ValueRange scaled = held_by(DType::Int64, product(other, of(node, "alpha", one)));
      return sum(self, name == "add" ? scaled : negated(scaled));
    }
    if (name == "remainder" && starts_at(other, 1) && other.high) return {Size(0), *other.high - 1};
    if ((name == "div" || name == "floor_divide") && starts_at(self, 0) && self.high && other.low &&
        starts_at(other, 1)) {
      return {Size(0), floor_div(*self.high, *other.low)};
    }
    if (name == "cumsum" && starts_at(self, 0)) return product(self, held_by(DType::Int64, {Size(1), length(node)}));
    if (const int edges = node.operand("boundaries"); name == "bucketize" && graph_.values[edges].obstacle.empty()) {
      return {Size(0), volume(graph_.values[edges].shape)};
    }
    return {};
  }

  Graph& graph_;
};

}  // namespace

void find_value_ranges(Graph& graph) { Finder(graph).find(); }

bool lies_within(const ValueRange& range, const Size& low, const Size& high, const SymbolRanges& symbols) {
  return range.low && range.high && (*range.low - low).bounds(symbols).low >= 0 &&
         (high - *range.high).bounds(symbols).low >= 0;
}

}  // namespace trtcore::graph
