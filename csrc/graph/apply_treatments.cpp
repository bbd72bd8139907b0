#include <algorithm>
#include <utility>

#include "graph/precision.h"

namespace trtcore::graph {
namespace {

// The argument that marks a node for `widen_sum`.
constexpr std::string_view kWideSum = "wide_sum";

Argument ref(int id) { return {ValueRef{id}}; }

class Rewriter {
 public:
  explicit Rewriter(Graph& graph) : graph_(graph), quantizer_(graph) {}

  void add(Node node) {
    origin_ = node.origin;
    const Treatment& treatment = node.treatment;
    const LayerArguments* layer =
        treatment.quantization.stored != Stored::None ? layer_arguments(graph_, node) : nullptr;
    const DType dtype = constants_fit(node) ? treatment.narrow : DType::Float32;
    const DType own = node.outputs.empty() ? DType::Other : graph_.values[node.outputs.front()].dtype;
    const DType result = own == DType::Float32 ? dtype : own;
    const bool wide_sum = std::erase_if(node.arguments, [](const auto& each) { return each.first == kWideSum; }) > 0;
    const bool widens = wide_sum && result == DType::Float16 && !treatment.quantization.rounds_input;
    bool narrows_mask = false;
    for (auto& [name, argument] : node.arguments) {
      auto* value = std::get_if<ValueRef>(&argument.value);
      if (layer != nullptr && name == layer->weight) continue;
      if (value != nullptr && name == "attn_mask" && is_half(dtype) && is_only_wide(value->id)) {
        narrows_mask = true;
      } else {
        retype(argument, dtype);
        if (value != nullptr && widens) value->id = widened(value->id);
      }
    }
    if (narrows_mask) node.arguments.emplace_back(kNarrowMask, Argument{true});
    for (int& id : node.outputs) {
      if (graph_.values[id].dtype != DType::Float32 || dtype == DType::Float32) continue;
      const int original = std::exchange(id, like(id, dtype));
      narrowed_[original] = id;
      unwritten_.insert(original);
    }
    const int narrow =
        widens ? std::exchange(node.outputs.front(), like(node.outputs.front(), DType::Float32)) : kNoValue;
    if (layer != nullptr) {
      std::ranges::move(quantizer_.rewritten(std::move(node), *layer), std::back_inserter(nodes_));
    } else {
      nodes_.push_back(std::move(node));
    }
    if (widens) call("aten._to_copy", {{"self", ref(nodes_.back().outputs.front())}}, narrow);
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

  Graph& graph_;
  Quantizer quantizer_;
  std::vector<Node> nodes_;
  std::string origin_;
  std::map<int, int> narrowed_;
  std::map<int, int> widened_;
  // Float32 values that so far exist in the narrow type alone.
  std::set<int> unwritten_;
};

}  // namespace

void widen_sum(Node& convolution) { convolution.arguments.emplace_back(kWideSum, Argument{true}); }

void apply_treatments(Graph& graph) {
  Rewriter rewriter(graph);
  for (Node& node : graph.nodes) rewriter.add(std::move(node));
  graph.nodes = rewriter.finish();
}

}  // namespace trtcore::graph
