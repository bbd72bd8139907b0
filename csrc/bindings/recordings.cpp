// CUDA graphs of Python work that calls engines. Whatever takes a lane's lock gives up the GIL first.
#include <pybind11/functional.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "ops/hooks.h"
#include "runtime/fork.h"
#include "runtime/recording.h"

namespace trtcore::bindings {
namespace {

using runtime::Lane;
using runtime::Recording;
using Addresses = std::vector<std::uintptr_t>;
using Tensors = py::typing::List<py::object>;
using WithoutGil = py::call_guard<py::gil_scoped_release>;

void* pointer(std::uintptr_t address) { return reinterpret_cast<void*>(address); }  // NOLINT(performance-no-int-to-ptr)

std::vector<void*> pointers(const Addresses& addresses) {
  std::vector<void*> converted(addresses.size());
  std::ranges::transform(addresses, converted.begin(), pointer);
  return converted;
}

std::vector<runtime::Region> regions(const py::list& tensors) {
  std::vector<runtime::Region> converted;
  for (const py::handle x : tensors) {
    converted.push_back({pointer(x.attr("data_ptr")().cast<std::uintptr_t>()), x.attr("nbytes").cast<std::size_t>()});
  }
  return converted;
}

runtime::Stream current_stream(int device) { return ops::current_stream({runtime::Device::Type::Cuda, device}); }

// A forked child leaves such objects alone, since they belong to its parent's CUDA context.
template <class T>
std::shared_ptr<T> of_this_process(T* object) {
  return {object, [](const T* owned) {
            if (!runtime::is_forked()) delete owned;
          }};
}

std::shared_ptr<Lane> create_lane(int device) {
  const runtime::cuda::DeviceScope scope(device);
  return of_this_process(new Lane(device));
}

std::shared_ptr<Recording> create_recording(std::shared_ptr<Lane> lane) {
  const runtime::cuda::DeviceScope scope(lane->device());
  return of_this_process(new Recording(std::move(lane)));
}

void rehearse(Recording& recording, const Recording::Work& work) {
  recording.rehearse(work, current_stream(recording.device()));
}

// `work` gives a list of the tensors that are its results.
void capture(Recording& recording, const Tensors& inputs, const py::typing::Callable<Tensors()>& work) {
  const std::vector<runtime::Region> given = regions(inputs);
  const py::gil_scoped_release released;
  recording.capture(given, [&] {
    const py::gil_scoped_acquire gil;
    return regions(work());
  });
}

void replay(Recording& recording, const Addresses& inputs, const Addresses& outputs) {
  recording.replay(pointers(inputs), pointers(outputs), current_stream(recording.device()));
}

bool is_being_recorded(int device) {
  runtime::refuse_if_forked();
  const runtime::cuda::DeviceScope scope(device);
  return Recording::current() != nullptr || runtime::cuda::is_capturing(current_stream(device));
}

}  // namespace

void bind_recordings(py::module_& module) {
  module.attr("CALLS_BEFORE_GRAPH") = runtime::kCallsBeforeGraph;
  module.attr("MOST_GRAPHS") = runtime::kMostGraphs;
  module.attr("MOST_COUNTED") = runtime::kMostCounted;
  module.def("is_being_recorded", is_being_recorded, "Whether this thread's work goes into a CUDA graph.", "device"_a);
  py::class_<Lane, std::shared_ptr<Lane>>(module, "Lane", "A stream and scratch memory that engines take turns to use.")
      .def(py::init(&create_lane), "device"_a)
      .def_property_readonly("stream",
                             [](const Lane& lane) { return reinterpret_cast<std::uintptr_t>(lane.own_stream()); });
  py::class_<Recording, std::shared_ptr<Recording>>(module, "Recording",
                                                    "A CUDA graph of Python work that calls engines.")
      .def(py::init(&create_recording), "lane"_a)
      .def("rehearse", rehearse, WithoutGil(), "work"_a)
      .def("capture", capture, "inputs"_a, "work"_a)
      .def("replay", replay, WithoutGil(), "inputs"_a, "outputs"_a);
}

}  // namespace trtcore::bindings
