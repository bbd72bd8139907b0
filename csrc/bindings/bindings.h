#pragma once

#include <pybind11/numpy.h>
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>
#include <pybind11/typing.h>

#include "common/dtype.h"
#include "common/size_reader.h"
#include "common/weights.h"

namespace trtcore::bindings {

namespace py = pybind11;
using namespace py::literals;
using ByteArray = py::array_t<std::uint8_t, py::array::c_style>;

// A NumPy array that shares the elements.
ByteArray bytes_of(const Weights& weights);

void bind_compiler(py::module_& module);
void bind_precision(py::module_& module);
void bind_placement(py::module_& module);
void bind_signatures(py::module_& module);
void bind_padding(py::module_& module);
void bind_plans(py::module_& module);
void bind_drivers(py::module_& module);
void bind_recordings(py::module_& module);
void bind_containers(py::module_& module);

// Shares a Python object with C++ code that may drop it without holding the GIL.
inline std::shared_ptr<py::object> share(py::object object) {
  return {new py::object(std::move(object)), [](py::object* owned) {
            const py::gil_scoped_acquire gil;
            delete owned;
          }};
}

}  // namespace trtcore::bindings

namespace pybind11::detail {

// Python holds a size as an int if it is known, and as its text if not.
template <>
struct type_caster<trtcore::Size> {
  PYBIND11_TYPE_CASTER(trtcore::Size, const_name("int | str"));

  bool load(handle source, bool /*convert*/) {
    if (!isinstance<int_>(source) && !isinstance<str>(source)) return false;
    value =
        isinstance<str>(source) ? trtcore::SizeReader().read(source.cast<std::string>()) : source.cast<std::int64_t>();
    return true;
  }

  static handle cast(const trtcore::Size& size, return_value_policy /*policy*/, handle /*parent*/) {
    return size.known() ? int_(size.value()).release() : str(size.str()).release();
  }
};

// Python holds a dtype as its name.
template <>
struct type_caster<trtcore::DType> {
  PYBIND11_TYPE_CASTER(trtcore::DType, const_name("str"));

  bool load(handle source, bool /*convert*/) {
    if (!isinstance<str>(source)) return false;
    value = trtcore::parse_dtype(source.cast<std::string>());
    return true;
  }

  static handle cast(trtcore::DType dtype, return_value_policy /*policy*/, handle /*parent*/) {
    return str(std::string(trtcore::name(dtype))).release();
  }
};

}  // namespace pybind11::detail
