// The layout of a plan's bytes.
#include "bindings/bindings.h"
#include "runtime/plan.h"

namespace trtcore::bindings {
namespace {

using runtime::Plan;

std::pair<py::bytes, std::vector<ByteArray>> unpack_plan(const ByteArray& packed) {
  const Plan plan = Plan::parse(std::as_bytes(std::span(packed.data(), static_cast<std::size_t>(packed.size()))));
  std::vector<ByteArray> sections;
  for (const runtime::Bytes section : {plan.about, plan.engine, plan.network, plan.weights}) {
    sections.emplace_back(std::ssize(section), reinterpret_cast<const std::uint8_t*>(section.data()), packed);
  }
  return {py::bytes(plan.digest), sections};
}

py::bytes plan_header(const py::bytes& digest, const std::array<std::uint64_t, 4>& lengths) {
  return Plan::header(digest, lengths);
}

}  // namespace

void bind_plans(py::module_& module) {
  module.def("plan_header", plan_header, "The bytes that precede four sections of these lengths.", "digest"_a,
             "lengths"_a);
  module.def("unpack_plan", unpack_plan, "A plan's digest, and views of its four sections.", "packed"_a);
}

}  // namespace trtcore::bindings
