// Compares Python containers with copies of them. Python's `==` ignores the order of a dict and the type of a number,
// and a model can depend on both. An accelerated object compares in every call, so a loop in Python is too slow.

#include <bit>

#include "bindings/bindings.h"

namespace trtcore::bindings {
namespace {

// Containers may hold themselves.
constexpr int kDeepest = 32;

bool same_contents(py::handle live, py::handle saved, int depth);

bool same_value(py::handle live, py::handle saved, int depth) {
  if (live.is(saved)) return true;
  if (Py_TYPE(live.ptr()) != Py_TYPE(saved.ptr()) || depth == kDeepest) return false;
  if (PyFloat_Check(live.ptr())) {
    return std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(live.ptr())) ==
           std::bit_cast<std::uint64_t>(PyFloat_AS_DOUBLE(saved.ptr()));
  }
  // `==` may run Python code, during which another thread may drop either value.
  return same_contents(py::reinterpret_borrow<py::object>(live), py::reinterpret_borrow<py::object>(saved), depth + 1);
}

bool same_dicts(py::handle live, py::handle saved, int depth) {
  if (PyDict_GET_SIZE(live.ptr()) != PyDict_GET_SIZE(saved.ptr())) return false;
  Py_ssize_t live_at = 0;
  Py_ssize_t saved_at = 0;
  PyObject* key = nullptr;
  PyObject* value = nullptr;
  PyObject* saved_key = nullptr;
  PyObject* saved_value = nullptr;
  while (PyDict_Next(live.ptr(), &live_at, &key, &value) != 0) {
    if (PyDict_Next(saved.ptr(), &saved_at, &saved_key, &saved_value) == 0) return false;
    if (key == saved_key && value == saved_value) continue;
    if (!same_value(py::make_tuple(py::handle(key), py::handle(value)),
                    py::make_tuple(py::handle(saved_key), py::handle(saved_value)), depth)) {
      return false;
    }
  }
  return true;
}

// An OrderedDict keeps its order apart from its entries. This gives a plain dict in that order.
py::object in_order(py::handle dict) {
  if (!PyODict_Check(dict.ptr()) || PyDict_GET_SIZE(dict.ptr()) < 2) return py::reinterpret_borrow<py::object>(dict);
  return py::dict(py::handle(reinterpret_cast<PyObject*>(&PyODict_Type)).attr("items")(dict));
}

bool same_sequences(py::handle live, py::handle saved, int depth) {
  const auto size = [](py::handle sequence) { return PySequence_Fast_GET_SIZE(sequence.ptr()); };
  for (Py_ssize_t at = 0; at < size(live) && at < size(saved); ++at) {
    if (!same_value(PySequence_Fast_GET_ITEM(live.ptr(), at), PySequence_Fast_GET_ITEM(saved.ptr(), at), depth)) {
      return false;
    }
  }
  return size(live) == size(saved);
}

bool is_sequence(py::handle value) { return PyList_Check(value.ptr()) || PyTuple_Check(value.ptr()); }

bool same_contents(py::handle live, py::handle saved, int depth) {
  if (PyDict_Check(live.ptr()) && PyDict_Check(saved.ptr())) {
    if (PyDict_GET_SIZE(live.ptr()) == 0) return PyDict_GET_SIZE(saved.ptr()) == 0;
    return same_dicts(in_order(live), in_order(saved), depth);
  }
  if (is_sequence(live) && is_sequence(saved)) return same_sequences(live, saved, depth);
  try {
    return live.equal(saved);
  } catch (const py::error_already_set& error) {
    // Tensors and arrays compare element by element, and then have no one truth.
    if (error.matches(PyExc_RuntimeError) || error.matches(PyExc_ValueError)) return false;
    throw;
  }
}

bool hold_the_same(const py::list& live, const py::list& saved) {
  if (live.size() != saved.size()) return false;
  for (std::size_t at = 0; at < live.size(); ++at) {
    if (!same_contents(live[at], saved[at], 0)) return false;
  }
  return true;
}

}  // namespace

void bind_containers(py::module_& module) {
  module.def("hold_the_same", &hold_the_same, "live"_a, "saved"_a,
             "Returns whether each container holds equal values of the same types as its copy, in the same order.");
}

}  // namespace trtcore::bindings
