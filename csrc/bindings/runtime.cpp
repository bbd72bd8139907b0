// Signatures and plans.
#include <pybind11/numpy.h>

#include "bindings/bindings.h"
#include "common/errors.h"
#include "runtime/plan.h"
#include "runtime/signature.h"

namespace trtcore::bindings {
namespace {

using runtime::Binding;
using runtime::Plan;
using runtime::Signature;
using ByteArray = py::array_t<std::uint8_t, py::array::c_style>;

runtime::Bytes span_of(const ByteArray& array) {
  return std::as_bytes(std::span(array.data(), static_cast<std::size_t>(array.size())));
}

py::tuple unpack_plan(const ByteArray& packed) {
  const Plan plan = Plan::parse(span_of(packed));
  py::list sections;
  for (const runtime::Bytes section : {plan.about, plan.engine, plan.network, plan.weights}) {
    sections.append(ByteArray(std::ssize(section), reinterpret_cast<const std::uint8_t*>(section.data()), packed));
  }
  return py::make_tuple(py::bytes(plan.digest), sections);
}

using Described = std::vector<std::pair<DType, Ints>>;

SymbolValues check(const Signature& signature, const Described& tensors) {
  std::vector<runtime::Argument> arguments;
  arguments.reserve(tensors.size());
  for (const auto& [dtype, sizes] : tensors) arguments.push_back({dtype, sizes});
  return signature.check(arguments, {});
}

bool accepts(const Signature& signature, const Described& tensors) {
  try {
    check(signature, tensors);
    return true;
  } catch (const InputError&) {
    return false;
  }
}

std::vector<SymbolValues> optimal(const Signature& signature) {
  std::vector<SymbolValues> profiles(signature.optimum_count());
  for (const runtime::Symbol& symbol : signature.symbols) {
    for (std::size_t index = 0; index < profiles.size(); ++index) profiles[index][symbol.name] = symbol.optimal[index];
  }
  return profiles;
}

auto symbols(const Signature& signature) {
  std::vector<std::tuple<std::string, std::int64_t, std::int64_t, Ints>> listed;
  listed.reserve(signature.symbols.size());
  for (const auto& each : signature.symbols)
    listed.emplace_back(each.name, each.range.low, each.range.high, each.optimal);
  return listed;
}

auto sources(const Signature& signature) {
  std::map<std::string, std::tuple<std::size_t, std::size_t, std::int64_t, std::int64_t>> by_symbol;
  for (const auto& source : signature.sources) {
    by_symbol[signature.symbols[source.symbol].name] = {source.input, source.axis, source.scale, source.offset};
  }
  return by_symbol;
}

}  // namespace

void bind_runtime(py::module_& module) {
  module.attr("FLAG_NAME") = runtime::kFlagName;
  py::class_<Binding>(module, "Binding")
      .def_readonly("name", &Binding::name)
      .def_readonly("dtype", &Binding::dtype)
      .def_readonly("shape", &Binding::shape)
      .def_readonly("bound", &Binding::bound);
  py::class_<Signature>(module, "Signature")
      .def(py::init(&Signature::parse))
      .def_readonly("inputs", &Signature::inputs)
      .def_readonly("outputs", &Signature::outputs)
      .def_readonly("rulers", &Signature::rulers)
      .def_readonly("driver", &Signature::driver)
      .def_readonly("host", &Signature::host)
      .def_readonly("cuda_graphs", &Signature::cuda_graphs)
      .def_readonly("specialized", &Signature::specialized)
      .def_readonly("follows", &Signature::follows)
      .def_readonly("passed", &Signature::passed)
      .def_readonly("cast_inputs", &Signature::cast_inputs)
      .def_readonly("checks", &Signature::checks)
      .def_readonly("gives_flag", &Signature::gives_flag)
      .def_readonly("written", &Signature::written)
      .def_property_readonly("device", [](const Signature& signature) { return text(signature.device); })
      .def_property_readonly("symbols", symbols)
      .def_property_readonly("sources", sources)
      .def_property_readonly("optimal", optimal)
      .def("check", check)
      .def("accepts", accepts);
  module.def("plan_header", [](const py::bytes& digest, const std::array<std::uint64_t, 4>& lengths) {
    return py::bytes(Plan::header(digest, lengths));
  });
  module.def("unpack_plan", unpack_plan);
}

}  // namespace trtcore::bindings
