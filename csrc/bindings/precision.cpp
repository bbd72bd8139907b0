// Lower precision and quantisation.
#include "graph/precision.h"

#include "bindings/bindings.h"

namespace trtcore::bindings {
namespace {

using graph::Graph;

void bind_quantization(py::module_& module) {
  using graph::Format;
  using graph::LayerArguments;
  py::enum_<Format>(module, "Format", "A value of the option `quantize`.")
      .value("NONE", Format::None)
      .value("INT8_WEIGHTS", Format::Int8Weights)
      .value("INT4_WEIGHTS", Format::Int4Weights)
      .value("INT8", Format::Int8)
      .value("FP8", Format::Float8);
  py::enum_<Stored>(module, "Stored", "The type of a quantised tensor's elements.")
      .value("NONE", Stored::None)
      .value("INT8", Stored::Int8)
      .value("INT4", Stored::Int4)
      .value("FLOAT8", Stored::Float8);
  py::class_<LayerArguments>(module, "LayerArguments", "The names of a layer's arguments, and its axis of channels.")
      .def_readonly("input", &LayerArguments::input)
      .def_readonly("weight", &LayerArguments::weight)
      .def_readonly("axis", &LayerArguments::axis);
  module.def(
      "layer_arguments",
      [](const Graph& graph, int node) {
        const LayerArguments* names = graph::layer_arguments(graph, graph.nodes.at(node));
        return names != nullptr ? std::optional(*names) : std::nullopt;
      },
      "None unless the node is a layer with constant weights, which could be quantised.", "graph"_a, "node"_a);
  module.def(
      "keep_quantization",
      [](Graph& graph, int node, Stored stored, const ByteArray& scales, double step, int zero) {
        const Weights floats(DType::Float32, scales.size() / 4, {share(scales), scales.data()});
        graph::keep_quantization(graph, graph.nodes.at(node), {stored, step != 0, step, zero, floats.floats(), {}});
      },
      "Quantises a layer as the model does. The scales are float32, and a step of 0 leaves the input as it is.",
      "graph"_a, "node"_a, "stored"_a, "scales"_a, "step"_a, "zero"_a);
  module.def(
      "drop_quantization", [](Graph& graph, int node) { graph.nodes.at(node).treatment.quantization = {}; },
      "Leaves a layer in its float type.", "graph"_a, "node"_a);
  module.def(
      "smooth",
      [](Graph& graph, int node, const std::vector<float>& peaks) {
        graph.nodes.at(node).treatment.quantization.smoothing = smoothing_factors(peaks);
      },
      "Moves the outliers among a product's input features into its weights.", "graph"_a, "node"_a, "peaks"_a);
}

}  // namespace

void bind_precision(py::module_& module) {
  using graph::Cast;
  using graph::Treatment;
  bind_quantization(module);
  py::enum_<Cast>(module, "Cast", "The way in which a model's source made a value float32.")
      .value("WIDENS", Cast::Widens)
      .value("WIDENS_OR_RESTORES", Cast::WidensOrRestores)
      .value("RESTORES", Cast::Restores);
  py::class_<Treatment>(module, "Treatment", "The precision that was chosen for a node.")
      .def_readonly("narrow", &Treatment::narrow)
      .def_property_readonly("stored", [](const Treatment& self) { return self.quantization.stored; })
      .def_property_readonly("rounds_input", [](const Treatment& self) { return self.quantization.rounds_input; });
  module.def(
      "choose_treatments",
      [](Graph& graph, DType narrow, graph::Format format, const std::map<int, double>& peaks,
         const std::map<int, Cast>& casts,
         const std::set<int>& kept) { return graph::choose_treatments(graph, {narrow, format, peaks, casts, kept}); },
      "Chooses each node's precision. Gives the reason for each that keeps more than was asked for.", "graph"_a,
      "narrow"_a, "format"_a, "peaks"_a, "casts"_a, "kept"_a);
  module.def(
      "widen_sum", [](Graph& graph, int node) { graph::widen_sum(graph.nodes.at(node)); },
      "Makes a node add up in float32.", "graph"_a, "node"_a);
  module.def(
      "treatment", [](const Graph& graph, int node) { return graph.nodes.at(node).treatment; }, "graph"_a, "node"_a);
}

}  // namespace trtcore::bindings
