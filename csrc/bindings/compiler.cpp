// Graphs in, segments and networks out.
#include <ranges>
#include <utility>

#include "bindings/bindings.h"
#include "convert/convert.h"
#include "graph/partition.h"
#include "graph/value_ranges.h"
#include "network/workarounds.h"

namespace trtcore::bindings {
namespace {

using graph::Argument;
using graph::Graph;

// Values, sizes that vary and dtypes come as pairs of a tag and a payload; the rest as Python's own types.
Argument to_argument(py::handle source) {
  if (source.is_none()) return {};
  if (py::isinstance<py::bool_>(source)) return {source.cast<bool>()};
  if (py::isinstance<py::int_>(source)) return {source.cast<Size>()};
  if (py::isinstance<py::float_>(source)) return {source.cast<double>()};
  if (py::isinstance<py::str>(source)) return {source.cast<std::string>()};
  if (py::isinstance<py::list>(source)) {
    Argument::List items;
    for (const py::handle item : source) items.push_back(to_argument(item));
    return {items};
  }
  const auto [tag, payload] = source.cast<std::pair<std::string, py::object>>();
  if (tag == "value") return {graph::ValueRef{payload.cast<int>()}};
  if (tag == "size") return {payload.cast<Size>()};
  return {payload.cast<DType>()};
}

py::object from_argument(const Argument& argument) {
  return std::visit(
      []<class T>(const T& value) -> py::object {
        if constexpr (std::is_same_v<T, graph::ValueRef>) {
          return py::make_tuple("value", value.id);
        } else if constexpr (std::is_same_v<T, Argument::List>) {
          py::list items;
          for (const Argument& item : value) items.append(from_argument(item));
          return items;
        } else {
          return py::cast(value);
        }
      },
      argument.value);
}

int add_constant(Graph& graph, DType dtype, const Shape& shape, const ByteArray& bytes) {
  const Weights weights(dtype, volume(shape).value(), {share(bytes), bytes.data()});
  if (weights.bytes() != static_cast<std::size_t>(bytes.size()))
    throw py::value_error("the bytes do not fit the shape");
  return graph.add({dtype, shape, weights, {}});
}

void add_node(Graph& graph, const std::string& op, const py::typing::Dict<py::str, py::object>& arguments,
              const std::vector<int>& outputs, const std::string& origin, const std::string& kept_in_torch,
              bool ordered) {
  graph::Node node{op, {}, outputs, origin, kept_in_torch, ordered};
  for (const auto& [name, value] : arguments) node.arguments.emplace_back(name.cast<std::string>(), to_argument(value));
  graph.nodes.push_back(std::move(node));
}

using Ranges = std::map<std::string, std::pair<std::int64_t, std::int64_t>>;

SymbolRanges with_ranges(SymbolRanges intervals, const Ranges& ranges) {
  for (const auto& [name, range] : ranges) intervals[name] = {range.first, range.second};
  return intervals;
}

void bind_graph(py::module_& module) {
  py::class_<graph::Segment>(module, "Segment", "A run of nodes that goes into one engine, or stays in PyTorch.")
      .def_readonly("engine", &graph::Segment::engine)
      .def_readonly("nodes", &graph::Segment::nodes)
      .def_readonly("inputs", &graph::Segment::inputs)
      .def_readonly("outputs", &graph::Segment::outputs)
      .def_readonly("data_sizes", &graph::Segment::data_sizes);
  py::class_<graph::Node>(module, "Node", "One call of an operator.")
      .def_readonly("op", &graph::Node::op)
      .def_readonly("outputs", &graph::Node::outputs)
      .def_readonly("origin", &graph::Node::origin)
      .def_property_readonly("arguments", [](const graph::Node& node) {
        py::typing::Dict<py::str, py::object> arguments;
        for (const auto& [name, argument] : node.arguments) arguments[py::str(name)] = from_argument(argument);
        return arguments;
      });
  py::class_<Graph>(module, "Graph", "A model's operators and values, each known by its number.")
      .def(py::init<>())
      .def_readwrite("inputs", &Graph::inputs)
      .def_readwrite("outputs", &Graph::outputs)
      .def_readonly("nodes", &Graph::nodes)
      .def(
          "constant",
          [](const Graph& graph, int id) {
            const std::optional<Weights>& weights = graph.values.at(id).constant;
            if (!weights) throw py::value_error("the value is no constant");
            return bytes_of(*weights);
          },
          "The bytes of a constant.", "value"_a)
      .def(
          "add_symbol",
          [](Graph& graph, const std::string& name, std::int64_t low, std::int64_t high) {
            graph.ranges[name] = {low, high};
          },
          "name"_a, "low"_a, "high"_a)
      .def(
          "add_tensor", [](Graph& graph, DType dtype, const Shape& shape) { return graph.add({dtype, shape, {}, {}}); },
          "dtype"_a, "shape"_a)
      .def(
          "add_opaque", [](Graph& graph, const std::string& why) { return graph.add({DType::Other, {}, {}, why}); },
          "Adds a value that no engine can hold.", "why"_a)
      .def("add_constant", add_constant, "dtype"_a, "shape"_a, "data"_a)
      .def("add_node", add_node, "Adds an operator. `kept_in_torch` is why it must stay in PyTorch, or empty.", "op"_a,
           "arguments"_a, "outputs"_a, "origin"_a, "kept_in_torch"_a, "ordered"_a)
      .def(
          "dtype", [](const Graph& graph, int id) { return graph.values.at(id).dtype; }, "value"_a)
      .def(
          "shape", [](const Graph& graph, int id) { return graph.values.at(id).shape; }, "value"_a)
      .def(
          "is_bound", [](const Graph& graph, int id) { return convert::is_bound(graph.values.at(id)); },
          "Whether an engine takes or returns the value. It omits one that is always empty.", "value"_a)
      .def(
          "lies_within",
          [](const Graph& graph, int id, const Size& low, const Size& high) {
            return graph::lies_within(graph.values.at(id).range, low, high, graph.ranges);
          },
          "Whether the value's elements are known to lie in a range.", "value"_a, "low"_a, "high"_a)
      .def(
          "refusals",
          [](Graph& graph, const net::Limits& limits, const Ranges& narrowed) {
            // The graph is complete by now.
            graph::find_value_ranges(graph);
            const SymbolRanges own = std::exchange(graph.ranges, with_ranges(graph.ranges, narrowed));
            std::vector<std::string> reasons = convert::refusals(graph, limits);
            graph.ranges = own;
            return reasons;
          },
          "The reason why each node cannot go into an engine over the `narrowed` ranges, which is empty if it can.",
          "limits"_a, "narrowed"_a = Ranges{})
      .def(
          "partition",
          [](const Graph& graph, const std::vector<bool>& converts, std::optional<std::size_t> most_nodes,
             const graph::DataSizes& data_sizes, const std::set<int>& light) {
            return graph::partition(graph, converts, most_nodes.value_or(graph.nodes.size()), data_sizes, light);
          },
          "The graph's segments, in the order in which they run.", "converts"_a, "most_nodes"_a,
          "data_sizes"_a = graph::DataSizes{}, "light"_a = std::set<int>{})
      .def(
          "optimized",
          [](const Graph& graph, const graph::Segment& segment, const net::Limits& limits, const Ranges& narrowed) {
            Graph part = graph::extract(graph, segment);
            part.ranges = with_ranges(part.ranges, narrowed);
            return convert::optimized(std::move(part), limits);
          },
          "A segment as a graph of its own, in the forms and types that TensorRT is given.", "segment"_a, "limits"_a,
          "narrowed"_a = Ranges{})
      .def("to_network", convert::to_network, "The TensorRT layers for an optimised graph.", "limits"_a,
           "exact_shapes"_a);
}

void bind_network(py::module_& module) {
  py::class_<net::Limits>(module, "Limits", "The layers and dtypes that a release of TensorRT lacks.")
      .def(py::init<std::string, std::set<std::string>, std::set<DType>>(), "tensorrt"_a, "missing_layers"_a,
           "missing_dtypes"_a);
  py::class_<net::TensorType>(module, "TensorType", "The dtype and shape of a network's tensor.")
      .def_readonly("dtype", &net::TensorType::dtype)
      .def_readonly("shape", &net::TensorType::shape);
  py::class_<net::Layer>(module, "Layer", "One TensorRT layer.")
      .def_readonly("kind", &net::Layer::kind)
      .def_readonly("inputs", &net::Layer::inputs)
      .def_readonly("outputs", &net::Layer::outputs)
      .def_readonly("attributes", &net::Layer::attributes)
      .def_readonly("origin", &net::Layer::origin)
      .def_readonly("node", &net::Layer::node)
      .def_property_readonly("weights", [](const net::Layer& layer) {
        return layer.weights ? std::optional(bytes_of(*layer.weights)) : std::nullopt;
      });
  py::class_<convert::Converted>(module, "Network", "The layers of one engine, with the messages of its checks.")
      .def_readonly("checks", &convert::Converted::checks)
      .def_readonly("tensors", &net::Network::tensors)
      .def_readonly("layers", &net::Network::layers)
      .def_readonly("inputs", &net::Network::inputs)
      .def_readonly("outputs", &net::Network::outputs)
      .def_readonly("size_inputs", &net::Network::size_inputs);
}

}  // namespace

ByteArray bytes_of(const Weights& weights) {
  const py::capsule owner(new Weights(weights), [](void* held) { delete static_cast<Weights*>(held); });
  return ByteArray(static_cast<py::ssize_t>(weights.bytes()), static_cast<const std::uint8_t*>(weights.data()), owner);
}

void bind_compiler(py::module_& module) {
  bind_network(module);
  bind_graph(module);
  module.def(
      "converted_ops",
      [] {
        const auto names = std::views::keys(convert::registry().all());
        return std::set<std::string>(names.begin(), names.end());
      },
      "The names of the operators that have a converter.");
  module.def("is_thin_product", net::workaround::is_thin, "Whether TensorRT has no matrix kernel for these shapes.",
             "a"_a, "b"_a, "transpose_b"_a);
  module.def("fits_engine", fits_engine, "Whether an engine can take and return tensors of a dtype.", "dtype"_a);
  module.def(
      "canonical_size", [](const Size& size) { return size; }, "The form in which equal sizes look alike.", "size"_a);
  module.def(
      "size_symbols", [](const Size& size) { return size.symbols(); }, "The symbols that a size depends on.", "size"_a);
  module.def(
      "size_bounds",
      [](const Size& size, const Ranges& ranges) {
        const auto [low, high] = size.bounds(with_ranges({}, ranges));
        return std::pair{low, high};
      },
      "A range that holds a size in every call. It may be wider than necessary.", "size"_a, "ranges"_a);
}

}  // namespace trtcore::bindings
