// The operators that could run outside an engine, and the stages that a choice of them gives.
#include "placement/placement.h"

#include "bindings/bindings.h"

namespace trtcore::bindings {

void bind_placement(py::module_& module) {
  using placement::Candidate;
  using placement::Placed;
  using placement::Stage;
  py::class_<Candidate>(module, "Candidate", "An operator that has a kernel outside TensorRT.")
      .def_readonly("node", &Candidate::node)
      .def_readonly("kind", &Candidate::kind)
      .def_readonly("key", &Candidate::key)
      .def_readonly("work", &Candidate::work)
      .def_readonly("leaves_bias", &Candidate::leaves_bias)
      .def_readonly("absorbed", &Candidate::absorbed);
  py::class_<Stage>(module, "Stage", "An engine, or the nodes that PyTorch runs between two engines.")
      .def_readonly("engine", &Stage::engine)
      .def_readonly("graph", &Stage::graph);
  py::class_<Placed>(module, "Placed", "Stages in running order, and their values for the graph's outputs.")
      .def_readonly("stages", &Placed::stages)
      .def_readonly("outputs", &Placed::outputs);
  module.def("candidates", placement::candidates, "The operators of an optimised graph that could be placed.",
             "graph"_a);
  module.def("place", placement::place, "Runs the candidates with these keys outside the engines.", "graph"_a,
             "keys"_a);
  module.def("trial", placement::trial, "What PyTorch would run for one candidate.", "graph"_a, "candidate"_a,
             py::call_guard<py::gil_scoped_release>());
}

}  // namespace trtcore::bindings
