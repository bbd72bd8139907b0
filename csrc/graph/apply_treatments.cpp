#include <algorithm>
#include <utility>

#include "common/quantize.h"
#include "graph/precision.h"

namespace trtcore::graph {
namespace {

// The argument that marks a node for `widen_sum`.
constexpr std::string_view kWideSum = "wide_sum";

Argument ref(int id) { return {ValueRef{id}}; }

class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : graph_(graph) {}

  void add(Node node) {
    origin_ = node.origin;
    const Treatment& treatment = node.treatment;
    const DType dtype = constants_fit(node) ? treatment.narrow : DType::Float32;
    const DType own = node.outputs.empty() ? DType::Other : graph_.values[node.outputs.front()].dtype;
    const DType result = own == DType::Float32 ? dtype : own;
    const bool wide_sum = std::erase_if(node.arguments, [](const auto& each) { return each.first == kWideSum; }) > 0;
    // TensorRT rounds a sum of float8 products to the result's type before it applies the scales, and float16
    // overflows.
    const bool widens = (wide_sum || !treatment.activation.empty()) && result == DType::Float16;
    bool narrows_mask = false;
    for (auto& [name, argument] : node.arguments) {
      auto* value = std::get_if<ValueRef>(&argument.value);
      if (value != nullptr && name == treatment.weight) {
        value->id = dequantized(value->id, treatment, widens ? DType::Float32 : result);
      } else if (value != nullptr && name == "attn_mask" && is_half(dtype) && is_only_wide(value->id)) {
        narrows_mask = true;
      } else {
        retype(argument, dtype);
        if (value != nullptr && widens) value->id = widened(value->id);
      }
      if (value != nullptr && name == treatment.activation) value->id = rounded(value->id, treatment.activation_peak);
    }
    if (narrows_mask) node.arguments.emplace_back(kNarrowMask, Argument{true});
    for (int& id : node.outputs) {
      if (graph_.values[id].dtype != DType::Float32 || dtype == DType::Float32) continue;
      const int original = std::exchange(id, like(id, dtype));
      narrowed_[original] = id;
      unwritten_.insert(original);
    }
    if (!widens) return nodes_.push_back(std::move(node));
    const int narrow = std::exchange(node.outputs.front(), like(node.outputs.front(), DType::Float32));
    nodes_.push_back(std::move(node));
    call("aten._to_copy", {{"self", ref(nodes_.back().outputs.front())}}, narrow);
  }

  std::vector<Node> finish() {
    for (const int id : graph_.outputs) as(id, DType::Float32);
    return std::move(nodes_);
  }

 private:
  int like(int id, DType dtype) { return graph_.add({dtype, graph_.values[id].shape, {}, {}}); }
  int constant(const Weights& weights, const Shape& shape) { return graph_.add({weights.dtype(), shape, weights, {}}); }
  bool is_only_wide(int id) const { return graph_.values[id].dtype == DType::Float32 && !unwritten_.contains(id); }

  int call(std::string_view op, std::vector<std::pair<std::string, Argument>> arguments, int result) {
    nodes_.push_back({std::string(op), std::move(arguments), {result}, origin_, {}, false});
    return result;
  }

  // Folding has made constants that calibration did not see.
  bool constants_fit(const Node& node) {
    if (node.treatment.narrow == DType::Float32 || node.argument("attn_mask") != nullptr) return true;
    return std::ranges::all_of(node.inputs(), [&](int id) {
      const std::optional<Weights> original = graph_.values[id].constant;
      if (!original || original->dtype() != DType::Float32 || !original->is_finite()) return true;
      const int narrow = as(id, node.treatment.narrow);
      const std::optional<Weights>& narrowed = graph_.values[narrow].constant;
      return narrowed && narrowed->is_finite();
    });
  }

  void retype(Argument& argument, DType dtype) {
    if (auto* value = std::get_if<ValueRef>(&argument.value)) value->id = as(value->id, dtype);
    if (auto* list = std::get_if<Argument::List>(&argument.value)) {
      for (Argument& item : *list) retype(item, dtype);
    }
  }

  // A float32 value of the original graph in either type. Others stay as they are.
  int as(int id, DType dtype) {
    if (graph_.values[id].dtype != DType::Float32) return id;
    if (dtype == DType::Float32) {
      return unwritten_.erase(id) > 0 ? call("aten._to_copy", {{"self", ref(narrowed_[id])}}, id) : id;
    }
    if (narrowed_.contains(id)) return narrowed_[id];
    return narrowed_[id] = converted(id, dtype);
  }

  int widened(int id) {
    if (widened_.contains(id)) return widened_[id];
    return widened_[id] = converted(id, DType::Float32);
  }

  int converted(int id, DType dtype) {
    const Value value = graph_.values[id];
    return value.constant ? constant(value.constant->to(dtype), value.shape)
                          : call("aten._to_copy", {{"self", ref(id)}}, like(id, dtype));
  }

  int dequantized(int id, const Treatment& treatment, DType dtype) {
    const Value weight = graph_.values[id];
    const auto key = std::tuple{id, treatment.weight_axis, dtype};
    if (dequantized_.contains(key)) return dequantized_[key];
    if (!weight.constant) throw std::logic_error("only a constant can be quantized");
    const auto [elements, scales] =
        quantize(*weight.constant, values(weight.shape), treatment.weight_axis, treatment.quantized, dtype);
    return dequantized_[key] = call(kDequantize,
                                    {{"self", ref(constant(elements, weight.shape))},
                                     {"scale", ref(constant(scales, {scales.count()}))},
                                     {"dim", {Size(treatment.weight_axis)}}},
                                    like(id, dtype));
  }

  int rounded(int id, double peak) {
    if (rounded_.contains(id)) return rounded_[id];
    const DType dtype = graph_.values[id].dtype;
    return rounded_[id] =
               call(kRoundToFloat8, {{"self", ref(id)}, {"scale", {activation_scale(peak, dtype)}}}, like(id, dtype));
  }

  Graph& graph_;
  std::vector<Node> nodes_;
  std::string origin_;
  std::map<int, int> narrowed_;
  std::map<int, int> widened_;
  // Float32 values that so far exist in the narrow type alone.
  std::set<int> unwritten_;
  std::map<std::tuple<int, int, DType>, int> dequantized_;
  std::map<int, int> rounded_;
};

}  // namespace

void widen_sum(Node& convolution) { convolution.arguments.emplace_back(kWideSum, Argument{true}); }

void apply_treatments(Graph& graph) {
  Rewriter rewriter(graph);
  for (Node& node : graph.nodes) rewriter.add(std::move(node));
  graph.nodes = rewriter.finish();
}

}  // namespace trtcore::graph
