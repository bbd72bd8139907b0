// Graphs in, segments and networks out.
#include <pybind11/numpy.h>

#include <ranges>

#include "bindings/bindings.h"
#include "convert/convert.h"
#include "graph/partition.h"
#include "graph/value_ranges.h"

namespace trtcore::bindings {
namespace {

using graph::Argument;
using graph::Graph;
using ByteArray = py::array_t<std::uint8_t, py::array::c_style>;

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

int add_constant(Graph& graph, DType dtype, const Shape& shape, const ByteArray& bytes) {
  const Weights weights(dtype, volume(shape).value(), {share(bytes), bytes.data()});
  if (weights.bytes() != static_cast<std::size_t>(bytes.size()))
    throw py::value_error("the bytes do not fit the shape");
  return graph.add({dtype, shape, weights, {}});
}

void add_node(Graph& graph, const std::string& op, const py::dict& arguments, const std::vector<int>& outputs,
              const std::string& origin, const std::string& pinned, bool ordered) {
  graph::Node node{op, {}, outputs, origin, pinned, ordered};
  for (const auto& [name, value] : arguments) node.arguments.emplace_back(name.cast<std::string>(), to_argument(value));
  graph.nodes.push_back(std::move(node));
}

void bind_graph(py::module_& module) {
  py::class_<graph::Segment>(module, "Segment")
      .def_readonly("engine", &graph::Segment::engine)
      .def_readonly("nodes", &graph::Segment::nodes)
      .def_readonly("inputs", &graph::Segment::inputs)
      .def_readonly("outputs", &graph::Segment::outputs);
  py::class_<Graph>(module, "Graph")
      .def(py::init<>())
      .def_readwrite("inputs", &Graph::inputs)
      .def_readwrite("outputs", &Graph::outputs)
      .def("add_symbol", [](Graph& graph, const std::string& name, std::int64_t low,
                            std::int64_t high) { graph.ranges[name] = {low, high}; })
      .def("add_tensor",
           [](Graph& graph, DType dtype, const Shape& shape) { return graph.add({dtype, shape, {}, {}}); })
      .def("add_opaque", [](Graph& graph, const std::string& why) { return graph.add({DType::Other, {}, {}, why}); })
      .def("add_constant", add_constant)
      .def("add_node", add_node)
      .def("dtype", [](const Graph& graph, int id) { return graph.values.at(id).dtype; })
      .def("shape", [](const Graph& graph, int id) { return graph.values.at(id).shape; })
      .def("is_bound", [](const Graph& graph, int id) { return convert::is_bound(graph.values.at(id)); })
      .def("lies_within",
           [](const Graph& graph, int id, const Size& low, const Size& high) {
             return graph::lies_within(graph.values.at(id).range, low, high, graph.ranges);
           })
      .def("refusals",
           [](Graph& graph, const net::Limits& limits) {
             // The graph is complete by now.
             graph::find_value_ranges(graph);
             return convert::refusals(graph, limits);
           })
      .def("partition",
           [](const Graph& graph, const std::vector<bool>& converts, std::optional<std::size_t> most_nodes) {
             return graph::partition(graph, converts, most_nodes.value_or(graph.nodes.size()));
           })
      .def("to_network", [](const Graph& graph, const graph::Segment& segment, const net::Limits& limits) {
        return convert::to_network(graph::extract(graph, segment), limits);
      });
}

void bind_network(py::module_& module) {
  py::class_<net::Limits>(module, "Limits").def(py::init<std::string, std::set<std::string>, std::set<DType>>());
  py::class_<net::TensorType>(module, "TensorType")
      .def_readonly("dtype", &net::TensorType::dtype)
      .def_readonly("shape", &net::TensorType::shape);
  py::class_<net::Layer>(module, "Layer")
      .def_readonly("kind", &net::Layer::kind)
      .def_readonly("inputs", &net::Layer::inputs)
      .def_readonly("outputs", &net::Layer::outputs)
      .def_readonly("attributes", &net::Layer::attributes)
      .def_readonly("origin", &net::Layer::origin)
      .def_property_readonly(
          "weights", [](const net::Layer& layer) { return layer.weights ? bytes_of(*layer.weights) : py::none(); });
  py::class_<convert::Converted>(module, "Network")
      .def_readonly("checks", &convert::Converted::checks)
      .def_readonly("tensors", &net::Network::tensors)
      .def_readonly("layers", &net::Network::layers)
      .def_readonly("inputs", &net::Network::inputs)
      .def_readonly("outputs", &net::Network::outputs)
      .def_readonly("size_inputs", &net::Network::size_inputs);
}

}  // namespace

py::object bytes_of(const Weights& weights) {
  const py::capsule owner(new Weights(weights), [](void* held) { delete static_cast<Weights*>(held); });
  return ByteArray(static_cast<py::ssize_t>(weights.bytes()), static_cast<const std::uint8_t*>(weights.data()), owner);
}

void bind_compiler(py::module_& module) {
  bind_network(module);
  bind_graph(module);
  module.def("converted_ops", [] {
    const auto names = std::views::keys(convert::registry().all());
    return std::set<std::string>(names.begin(), names.end());
  });
  module.def("fits_engine", fits_engine);
  module.def("canonical_size", [](const Size& size) { return size; });
  module.def("size_symbols", [](const Size& size) { return size.symbols(); });
  module.def("size_bounds", [](const Size& size, const std::map<std::string, std::array<std::int64_t, 2>>& ranges) {
    SymbolRanges intervals;
    for (const auto& [name, range] : ranges) intervals[name] = {range[0], range[1]};
    const auto [low, high] = size.bounds(intervals);
    return std::pair{low, high};
  });
}

}  // namespace trtcore::bindings
