#include "bindings/bindings.h"

PYBIND11_MODULE(_C, module) {
  trtcore::bindings::bind_compiler(module);
  trtcore::bindings::bind_precision(module);
  trtcore::bindings::bind_runtime(module);
  trtcore::bindings::bind_drivers(module);
  trtcore::bindings::bind_recordings(module);
}
