#include "bindings/bindings.h"

// A class is bound before the functions that use it, so that the generated stub has its Python name.
PYBIND11_MODULE(_C, module) {
  module.doc() = "The C++ core. csrc/bindings defines it, and tools/core_stub.py writes its type stub.";
  trtcore::bindings::bind_compiler(module);
  trtcore::bindings::bind_precision(module);
  trtcore::bindings::bind_placement(module);
  trtcore::bindings::bind_signatures(module);
  trtcore::bindings::bind_padding(module);
  trtcore::bindings::bind_plans(module);
  trtcore::bindings::bind_drivers(module);
  trtcore::bindings::bind_recordings(module);
  trtcore::bindings::bind_containers(module);
}
