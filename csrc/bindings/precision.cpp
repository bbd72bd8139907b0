// Lower precision. ONNX models use the same choices and the same rounding.
#include "graph/precision.h"

#include "bindings/bindings.h"
#include "common/quantize.h"

namespace trtcore::bindings {

void bind_precision(py::module_& module) {
  using graph::Cast;
  using graph::Graph;
  using graph::Treatment;
  py::enum_<Cast>(module, "Cast")
      .value("WIDENS", Cast::Widens)
      .value("WIDENS_OR_RESTORES", Cast::WidensOrRestores)
      .value("RESTORES", Cast::Restores);
  py::class_<Treatment>(module, "Treatment")
      .def_readonly("narrow", &Treatment::narrow)
      .def_readonly("quantized", &Treatment::quantized)
      .def_readonly("weight", &Treatment::weight)
      .def_readonly("weight_axis", &Treatment::weight_axis)
      .def_readonly("activation", &Treatment::activation)
      .def_readonly("activation_peak", &Treatment::activation_peak);
  module.def("choose_treatments",
             [](Graph& graph, DType narrow, DType quantized, const std::map<int, double>& peaks,
                const std::map<int, Cast>& casts, const std::set<int>& kept, const std::map<int, bool>& telling) {
               return graph::choose_treatments(graph, {narrow, quantized, peaks, casts, kept, telling});
             });
  module.attr("UNCALIBRATED") = graph::kUncalibrated;
  module.def("widen_sum", [](Graph& graph, int node) { graph::widen_sum(graph.nodes.at(node)); });
  module.def("treatment", [](const Graph& graph, int node) { return graph.nodes.at(node).treatment; });
  module.def("quantize", [](const Graph& graph, int id, int axis, DType elements, DType scales) {
    const graph::Value& value = graph.values.at(id);
    if (!value.constant) throw py::value_error("only a constant can be quantized");
    const Quantized result = quantize(*value.constant, values(value.shape), axis, elements, scales);
    return py::make_tuple(bytes_of(result.elements), bytes_of(result.scales));
  });
  module.def("activation_scale", activation_scale);
}

}  // namespace trtcore::bindings
