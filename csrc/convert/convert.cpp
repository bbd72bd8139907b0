#include "convert/convert.h"

#include <algorithm>

#include "convert/families.h"
#include "convert/heads.h"
#include "convert/indexing.h"
#include "convert/quantized.h"
#include "graph/passes.h"
#include "graph/precision.h"
#include "network/workarounds.h"

namespace trtcore::convert {
namespace {

// TensorRT computes while building whatever needs no input, and stores it. Past this many elements, it should not.
constexpr std::int64_t kLargestFolded = 1 << 20;

Results requirement(Op& op) {
  op.checks().require_all(op.tensor("condition"), op.string("message"));
  return {};
}

Converter converter_for(const graph::Node& node) {
  if (node.op == graph::kRequire) return requirement;
  if (node.op == graph::kRotaryEmbedding) return rotate;
  if (node.op == graph::kSplitHeads) return split_heads;
  if (node.op == graph::kFromChannelsLast) return [](Op& op) { return from_channels_last(op.tensor("self")); };
  if (node.op == graph::kToChannelsLast) return [](Op& op) { return to_channels_last(op.tensor("self")); };
  if (node.op == graph::kDequantize) return dequantize;
  if (node.op == graph::kLinearOfQuantizedWeights) return linear_of_quantized_weights;
  if (node.op == graph::kSmooth) return smooth;
  if (node.op == graph::kQuantizedLinear) return quantized_linear;
  if (node.op == graph::kQuantizedConvolution) return quantized_convolution;
  const auto found = registry().all().find(node.op);
  require(found != registry().all().end(), "it has no converter");
  return found->second;
}

// Converts nodes one after another into one network.
class Conversion {
 public:
  Conversion(const graph::Graph& graph, const std::vector<int>& use_counts, const net::Limits& limits,
             std::vector<SymbolValues> exact_shapes = {})
      : graph_(graph),
        use_counts_(use_counts),
        builder_(graph.ranges, limits, std::move(exact_shapes)),
        checks_(graph.ranges) {}

  // Declares the inputs before any layer, so that their shapes can give the symbols.
  void declare(const std::vector<int>& inputs) {
    for (const int id : inputs) {
      const graph::Value& value = held(id);
      if (value.constant || !is_bound(value)) continue;
      tensors_[id] = across_boundary(builder_.input(value.dtype, value.shape), carrier(value.dtype));
      varying_.insert(id);
      if (!anchor_.present() && builder_.bounds(volume(value.shape)).low > 0) anchor_ = tensors_[id];
    }
  }

  void convert(const graph::Node& node, int index = net::kAbsent) {
    const Converter converter = converter_for(node);
    builder_.set_origin(node.origin, index);
    // A requirement stands for another operator, which its message names.
    const bool is_requirement = node.op == graph::kRequire;
    checks_.set_preface(is_requirement ? "" : node.origin + ": ");
    const bool varies = std::ranges::any_of(node.inputs(), [&](int id) { return varying_.contains(id); });
    const bool defer = !varies && anchor_.present() && grows_large(node);
    if (varies || defer) varying_.insert(node.outputs.begin(), node.outputs.end());
    Op op(graph_, node, use_counts_, builder_, checks_, [&](int id) {
      Tensor operand = defer ? at_run_time(tensor(id)) : tensor(id);
      checks_.note(operand, graph_.values[id].range);
      return operand;
    });
    const auto needed = [&](int output) { return op.wants(output) && is_bound(held(node.outputs[output])); };
    const Axes outputs = net::axis_range(0, op.output_count());
    if (!is_requirement && std::ranges::none_of(outputs, needed)) return;

    const Results results = converter(op);
    op.require_all_read();
    for (const int output : outputs) {
      if (!needed(output)) continue;
      require(output < std::ssize(results) && results[output].present(), "its result ", output, " does not convert");
      const Tensor result = convert_dtype(results[output], op.dtype(output));
      tensors_[node.outputs[output]] =
          expand(defer && node.inputs().empty() ? at_run_time(result) : result, op.shape(output));
    }
  }

  Converted finish() {
    std::vector<Tensor> outputs;
    std::vector<DType> dtypes;
    for (const int id : graph_.outputs) {
      if (!is_bound(held(id))) continue;
      outputs.push_back(tensor(id));
      dtypes.push_back(held(id).dtype);
    }
    if (!checks_.messages().empty()) {
      outputs.push_back(checks_.flag());
      dtypes.push_back(DType::Int32);
    }
    for (const Tensor& input : builder_.inputs_used_for_shape_only(outputs)) {
      Tensor& result = *std::ranges::min_element(outputs, {}, [](const Tensor& each) { return known(each.shape); });
      result = net::workaround::reading_elements(result, input);
    }
    std::ranges::transform(outputs, dtypes, outputs.begin(), across_boundary);
    return {builder_.finish(outputs), checks_.messages()};
  }

  // The value, if an engine can hold it.
  const graph::Value& held(int id) const {
    const graph::Value& value = graph_.values.at(id);
    require(value.obstacle.empty(), value.obstacle);
    require(fits_engine(value.dtype), "TensorRT has no ", value.dtype);
    return value;
  }

 private:
  // Classic TensorRT casts uint8 only to and from floats.
  static Tensor across_boundary(const Tensor& x, DType dtype) {
    const bool bytes = x.dtype == DType::UInt8 || dtype == DType::UInt8;
    return cast(bytes ? cast(x, DType::Float32) : x, dtype);
  }

  bool grows_large(const graph::Node& node) const {
    const auto elements = [&](const std::vector<int>& ids) {
      Size total = 0;
      for (const int id : ids) total = total + volume(graph_.values[id].shape);
      return total.known() ? total.value() : 0;
    };
    return elements(node.outputs) > std::max(kLargestFolded, elements(node.inputs()));
  }

  // The same values, read at an index that comes from an input and is always 0.
  Tensor at_run_time(const Tensor& x) const {
    const Tensor first = reshape(corner(anchor_, Shape(anchor_.rank(), 1)), {});
    const Tensor zero = cast(cast(first, DType::Bool), DType::Int32) / 2;
    return x.empty() ? x : gather(unsqueeze(x, 0), zero, 0);
  }

  Tensor tensor(int id) {
    if (const auto found = tensors_.find(id); found != tensors_.end()) return found->second;
    const graph::Value& value = held(id);
    const DType dtype = carrier(value.dtype);
    if (!is_bound(value)) return full(builder_, value.shape, dtype, 0);
    if (!value.constant) throw std::logic_error("a value is read before it is computed");
    return tensors_[id] = builder_.constant(value.constant->to(dtype), values(value.shape));
  }

  const graph::Graph& graph_;
  const std::vector<int>& use_counts_;
  net::Builder builder_;
  Checks checks_;
  std::map<int, Tensor> tensors_;
  // The values that depend on an input, and an input that is never empty.
  std::set<int> varying_;
  Tensor anchor_;
};

}  // namespace

const Registry& registry() {
  static const Registry all = every_family();
  return all;
}

bool is_bound(const graph::Value& value) { return volume(value.shape) != 0; }

std::vector<std::string> refusals(const graph::Graph& graph, const net::Limits& limits) {
  const std::vector<int> use_counts = graph.use_counts();
  std::vector<std::string> reasons;
  for (const graph::Node& node : graph.nodes) {
    try {
      require(node.kept_in_torch.empty() || node.op == graph::kRequire, node.kept_in_torch);
      Conversion trial(graph, use_counts, limits);
      for (const int id : node.outputs) {
        if (use_counts[id] > 0) trial.held(id);
      }
      trial.declare(node.inputs());
      trial.convert(node);
      reasons.emplace_back();
    } catch (const Unsupported& refusal) {
      reasons.push_back(refusal.message());
    }
  }
  return reasons;
}

graph::Graph optimized(graph::Graph graph, const net::Limits& limits) {
  graph::fold_batch_norms(graph);
  graph::recognise_gelu(graph);
  if (!limits.missing_layers.contains("rotary_embedding")) graph::fuse_rotary_embeddings(graph);
  graph::drop_needless_masks(graph);
  graph::merge_projections(graph);
  graph::apply_treatments(graph);
  graph::flatten_shared_lookups(graph);
  graph::merge_quantized_weights(graph);
  return graph;
}

Converted to_network(const graph::Graph& graph, const net::Limits& limits, std::vector<SymbolValues> exact_shapes) {
  const std::vector<int> use_counts = graph.use_counts();
  Conversion conversion(graph, use_counts, limits, std::move(exact_shapes));
  conversion.declare(graph.inputs);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) conversion.convert(graph.nodes[index], index);
  return conversion.finish();
}

}  // namespace trtcore::convert
