// CUDA graphs of Python work that calls engines. Whatever waits for a lane gives up the GIL first.
#include <pybind11/functional.h>

#include <algorithm>

#include "bindings/bindings.h"
#include "ops/hooks.h"
#include "runtime/fork.h"
#include "runtime/recording.h"

namespace trtcore::bindings {
namespace {

using runtime::Lane;
using runtime::Lanes;
using runtime::RecordedWork;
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

template <class T>
std::shared_ptr<T> create_on(int device) {
  const runtime::cuda::DeviceScope scope(device);
  return of_this_process(new T(device));
}

std::shared_ptr<RecordedWork> create_work(std::shared_ptr<Lanes> lanes, bool side_by_side) {
  return of_this_process(new RecordedWork(std::move(lanes), side_by_side ? runtime::kMostLanes : 1));
}

struct OwnedStream {
  runtime::cuda::Handle handle = runtime::cuda::create_stream();
};

std::shared_ptr<OwnedStream> create_stream_on(int device) {
  const runtime::cuda::DeviceScope scope(device);
  const runtime::cuda::RelaxedCapture relaxed;
  return of_this_process(new OwnedStream);
}

std::uintptr_t address_of(const OwnedStream& stream) { return reinterpret_cast<std::uintptr_t>(stream.handle.get()); }

std::uintptr_t stream_of(const Lane& lane) { return reinterpret_cast<std::uintptr_t>(lane.own_stream()); }

// A recording that is being made. It is valid only during the call of the Python function that gets it.
struct Draft {
  Recording* recording;
  const runtime::Turn* turn;
};
using Record = py::typing::Callable<py::typing::Optional<py::int_>(Draft)>;

RecordedWork::Record calling(const Record& record) {
  return [&record](Recording& recording, const runtime::Turn& turn) {
    const py::gil_scoped_acquire gil;
    return record(Draft{&recording, &turn}).cast<std::optional<std::size_t>>();
  };
}

void rehearse(const Draft& draft, const Recording::Work& work) { draft.recording->rehearse(work, *draft.turn); }

// `work` gives a list of the tensors that are its results.
void capture(const Draft& draft, const Tensors& inputs, const py::typing::Callable<Tensors()>& work) {
  const std::vector<runtime::Region> given = regions(inputs);
  const py::gil_scoped_release released;
  const auto results = [&] {
    const py::gil_scoped_acquire gil;
    return regions(work());
  };
  draft.recording->capture(given, results, *draft.turn);
}

bool record_first(RecordedWork& work, const Record& record) {
  return work.record(calling(record), current_stream(work.device()));
}

void replay(RecordedWork& work, const Addresses& inputs, const Addresses& outputs, const Record& record) {
  work.replay(pointers(inputs), pointers(outputs), calling(record), current_stream(work.device()));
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
  module.attr("MOST_LANES") = runtime::kMostLanes;
  module.attr("MOST_COUNTED") = runtime::kMostCounted;
  module.def("is_being_recorded", is_being_recorded, "Whether this thread's work goes into a CUDA graph.", "device"_a);
  py::class_<OwnedStream, std::shared_ptr<OwnedStream>>(module, "Stream", "A stream that no other code is given.")
      .def(py::init(&create_stream_on), "device"_a)
      .def_property_readonly("address", address_of);
  py::class_<Lane, std::shared_ptr<Lane>>(module, "Lane", "A stream and scratch memory that engines take turns to use.")
      .def(py::init(&create_on<Lane>), "device"_a)
      .def_property_readonly("stream", stream_of);
  py::class_<Lanes, std::shared_ptr<Lanes>>(module, "Lanes", "Lanes, of which there are more as threads contend.")
      .def(py::init(&create_on<Lanes>), "device"_a);
  py::class_<Draft>(module, "Draft", "A CUDA graph that is being made in one lane, of Python work that calls engines.")
      .def_property_readonly("stream", [](const Draft& draft) { return stream_of(*draft.turn->lane); })
      .def("rehearse", rehearse, WithoutGil(), "work"_a)
      .def("capture", capture, "inputs"_a, "work"_a);
  py::class_<RecordedWork, std::shared_ptr<RecordedWork>>(
      module, "RecordedWork", "The CUDA graphs of the same work in each lane. csrc/runtime/recording.h explains it.")
      .def(py::init(&create_work), "lanes"_a, "side_by_side"_a)
      .def("record", record_first, WithoutGil(), "record"_a)
      .def("replay", replay, WithoutGil(), "inputs"_a, "outputs"_a, "record"_a);
}

}  // namespace trtcore::bindings
