// Lower precision. ONNX models use the same choices and the same rounding.
#include "graph/precision.h"

#include "bindings/bindings.h"
#include "common/quantize.h"

namespace trtcore::bindings {

void bind_precision(py::module_& module) {
  using graph::Cast;
  using graph::Graph;
  using graph::Treatment;
  py::enum_<Cast>(module, "Cast", "The way in which a model's source made a value float32.")
      .value("WIDENS", Cast::Widens)
      .value("WIDENS_OR_RESTORES", Cast::WidensOrRestores)
      .value("RESTORES", Cast::Restores);
  py::class_<Treatment>(module, "Treatment", "The precision that was chosen for a node.")
      .def_readonly("narrow", &Treatment::narrow)
      .def_readonly("quantized", &Treatment::quantized)
      .def_readonly("weight", &Treatment::weight)
      .def_readonly("weight_axis", &Treatment::weight_axis)
      .def_readonly("activation", &Treatment::activation)
      .def_readonly("activation_peak", &Treatment::activation_peak);
  module.def(
      "choose_treatments",
      [](Graph& graph, DType narrow, DType quantized, const std::map<int, double>& peaks,
         const std::map<int, Cast>& casts, const std::set<int>& kept, const std::map<int, bool>& telling) {
        return graph::choose_treatments(graph, {narrow, quantized, peaks, casts, kept, telling});
      },
      "Chooses each node's precision. Gives the reason for each that stays in float32.", "graph"_a, "narrow"_a,
      "quantized"_a, "peaks"_a, "casts"_a, "kept"_a, "telling"_a);
  module.attr("UNCALIBRATED") = graph::kUncalibrated;
  module.def(
      "widen_sum", [](Graph& graph, int node) { graph::widen_sum(graph.nodes.at(node)); },
      "Makes a node add up in float32.", "graph"_a, "node"_a);
  module.def(
      "treatment", [](const Graph& graph, int node) { return graph.nodes.at(node).treatment; }, "graph"_a, "node"_a);
  module.def(
      "quantize",
      [](const Graph& graph, int id, int axis, DType elements, DType scales) {
        const graph::Value& value = graph.values.at(id);
        if (!value.constant) throw py::value_error("only a constant can be quantized");
        const Quantized result = quantize(*value.constant, values(value.shape), axis, elements, scales);
        return std::pair{bytes_of(result.elements), bytes_of(result.scales)};
      },
      "The bytes of a constant's rounded elements, and of their scales.", "graph"_a, "value"_a, "axis"_a, "elements"_a,
      "scales"_a);
  module.def("activation_scale", activation_scale,
             "The scale for rounding to float8 a tensor with this largest magnitude.", "peak"_a, "dtype"_a);
}

}  // namespace trtcore::bindings
