// Signatures, which Python sees as immutable values, and the optimisation profiles that follow from them.
#include <algorithm>

#include "bindings/bindings.h"
#include "common/errors.h"
#include "runtime/profiles.h"
#include "runtime/signature.h"

namespace trtcore::bindings {
namespace {

using runtime::Binding;
using runtime::Signature;
using runtime::Symbol;
using Bindings = std::vector<Binding>;
using Names = std::vector<std::string>;
// The dtype and the shape of each tensor of a call.
using Described = std::vector<std::pair<DType, Ints>>;
// The cost and the slack.
using Padding = std::optional<std::pair<Size, std::int64_t>>;

template <class T>
void set_if_given(T& field, std::optional<T>& value) {
  if (value) field = std::move(*value);
}

template <class T>
bool equals(const T& own, const py::object& other) {
  return py::isinstance<T>(other) && own == other.cast<const T&>();
}

void bind_binding(py::module_& module) {
  using State = std::tuple<std::string, DType, Shape, bool>;
  py::class_<Binding>(module, "Binding", "An input or output of a call. `bound` is False if the engine lacks it.")
      .def(py::init<std::string, DType, Shape, bool>(), "name"_a, "dtype"_a, "shape"_a, "bound"_a = true)
      .def_readonly("name", &Binding::name)
      .def_readonly("dtype", &Binding::dtype)
      .def_readonly("shape", &Binding::shape)
      .def_readonly("bound", &Binding::bound)
      .def(
          "replace",
          [](Binding binding, std::optional<Shape> shape, std::optional<bool> bound) {
            set_if_given(binding.shape, shape);
            set_if_given(binding.bound, bound);
            return binding;
          },
          "A copy with these changes.", py::kw_only(), "shape"_a = py::none(), "bound"_a = py::none())
      .def("__eq__", equals<Binding>, "other"_a)
      .def("__hash__", [](const Binding& x) { return py::hash(py::str(x.name)); })
      .def("__repr__", [](const Binding& x) { return text("<Binding ", x.name, ": ", x.dtype, x.shape, ">"); })
      .def(py::pickle([](const Binding& x) { return State{x.name, x.dtype, x.shape, x.bound}; },
                      [](const State& state) {
                        return std::apply([](auto... parts) { return Binding{std::move(parts)...}; }, state);
                      }));
}

Symbol make_symbol(std::string name, std::int64_t low, std::int64_t high, Ints optimal) {
  return {std::move(name), {low, high}, std::move(optimal)};
}

void bind_symbol(py::module_& module) {
  using State = std::tuple<std::string, std::int64_t, std::int64_t, Ints>;
  const auto state_of = [](const Symbol& x) { return State{x.name, x.range.low, x.range.high, x.optimal}; };
  py::class_<Symbol>(module, "Symbol", "A size that changes between calls, with its optimal value in each profile.")
      .def(py::init(&make_symbol), "name"_a, "low"_a, "high"_a, "optimal"_a)
      .def_readonly("name", &Symbol::name)
      .def_property_readonly("low", [](const Symbol& symbol) { return symbol.range.low; })
      .def_property_readonly("high", [](const Symbol& symbol) { return symbol.range.high; })
      .def_readonly("optimal", &Symbol::optimal)
      .def("__eq__", equals<Symbol>, "other"_a)
      .def("__hash__", [](const Symbol& x) { return py::hash(py::str(x.name)); })
      .def("__repr__",
           [](const Symbol& x) { return text("<Symbol ", x.name, ": ", x.range.low, "..", x.range.high, ">"); })
      .def(py::pickle(state_of, [](State state) { return std::apply(make_symbol, std::move(state)); }));
}

Signature make_signature(Bindings inputs, Bindings outputs, std::vector<Symbol> symbols, Names passed, Shape guards,
                         bool cast_inputs, bool host) {
  Signature signature;
  signature.driver = runtime::kReferenceDriver;
  signature.inputs = std::move(inputs);
  signature.outputs = std::move(outputs);
  signature.symbols = std::move(symbols);
  signature.passed = std::move(passed);
  signature.guards = std::move(guards);
  signature.cast_inputs = cast_inputs;
  signature.host = host;
  signature.complete();
  signature.singles = runtime::find_singles(signature.symbols);
  return signature;
}

Signature replace(Signature signature, std::optional<Bindings> inputs, std::optional<Bindings> outputs,
                  std::optional<Bindings> size_inputs, std::optional<Names> checks,
                  std::optional<std::vector<std::size_t>> written, std::optional<bool> cast_inputs,
                  std::optional<bool> cuda_graphs, std::optional<bool> specialized, std::optional<std::string> lane,
                  std::optional<std::vector<Symbol>> symbols, const Padding& padding) {
  set_if_given(signature.inputs, inputs);
  set_if_given(signature.outputs, outputs);
  set_if_given(signature.size_inputs, size_inputs);
  set_if_given(signature.checks, checks);
  set_if_given(signature.written, written);
  set_if_given(signature.cast_inputs, cast_inputs);
  set_if_given(signature.cuda_graphs, cuda_graphs);
  set_if_given(signature.specialized, specialized);
  set_if_given(signature.lane, lane);
  set_if_given(signature.symbols, symbols);
  if (padding) signature.padding = runtime::Padding{padding->first, padding->second};
  signature.complete();
  if (symbols) signature.singles = runtime::find_singles(signature.symbols);
  return signature;
}

std::vector<runtime::Argument> arguments_of(const Described& tensors) {
  std::vector<runtime::Argument> arguments;
  arguments.reserve(tensors.size());
  for (const auto& [dtype, sizes] : tensors) arguments.push_back({dtype, sizes});
  return arguments;
}

std::vector<SymbolValues> optimal(const Signature& signature) {
  std::vector<SymbolValues> profiles(signature.optimum_count());
  for (std::size_t index = 0; index < profiles.size(); ++index) profiles[index] = signature.optimum(index);
  return profiles;
}

Padding padding_of(const Signature& signature) {
  return signature.padding ? Padding({signature.padding->cost, signature.padding->slack}) : std::nullopt;
}

auto sources(const Signature& signature) {
  std::map<std::string, std::tuple<std::size_t, std::size_t, std::int64_t, std::int64_t>> by_symbol;
  for (const auto& source : signature.sources) {
    by_symbol[signature.symbols[source.symbol].name] = {source.input, source.axis, source.scale, source.offset};
  }
  return by_symbol;
}

std::string describe(const Signature& signature, const Binding& binding) {
  return text(binding.dtype, signature.describe_shape(binding));
}

std::pair<Names, Names> describe_engine(const Signature& signature) {
  const auto bound = [&](const Bindings& bindings) {
    Names described;
    for (const Binding& binding : bindings) {
      if (binding.bound) described.push_back(describe(signature, binding));
    }
    return described;
  };
  return {bound(signature.inputs), bound(signature.outputs)};
}

void bind_signature(py::module_& module) {
  const py::none same;
  const py::tuple empty;
  py::class_<Signature>(module, "Signature",
                        "The inputs, outputs and options of a call. csrc/runtime/signature.h explains each field.")
      .def(py::init(&make_signature), "A signature for the reference executor on the CPU, until it is `placed`.",
           "inputs"_a, "outputs"_a = empty, "symbols"_a = empty, py::kw_only(), "passed"_a = empty, "guards"_a = empty,
           "cast_inputs"_a = false, "host"_a = false)
      .def_static("parse", &Signature::parse, "The signature that a text of any version describes.", "text"_a)
      .def("text", &Signature::str, "The text form, which the operators take and files hold. Each call writes it anew.")
      .def("replace", replace, "A copy with these changes.", py::kw_only(), "inputs"_a = same, "outputs"_a = same,
           "size_inputs"_a = same, "checks"_a = same, "written"_a = same, "cast_inputs"_a = same,
           "cuda_graphs"_a = same, "specialized"_a = same, "lane"_a = same, "symbols"_a = same, "padding"_a = same)
      .def(
          "located",
          [](const Signature& signature, const std::string& device, const std::string& driver) {
            return signature.located(runtime::Device::parse(device), driver);
          },
          "A copy for another device, such as 'cuda:0', and driver.", "device"_a, "driver"_a)
      .def("following", &Signature::following, "A copy for calls that run on the device of one more, last tensor.")
      .def_readonly("inputs", &Signature::inputs)
      .def_readonly("outputs", &Signature::outputs)
      .def_readonly("size_inputs", &Signature::size_inputs)
      .def_readonly("symbols", &Signature::symbols)
      .def_readonly("host", &Signature::host)
      .def_readonly("cuda_graphs", &Signature::cuda_graphs)
      .def_readonly("specialized", &Signature::specialized)
      .def_readonly("follows", &Signature::follows)
      .def_readonly("passed", &Signature::passed)
      .def_readonly("guards", &Signature::guards)
      .def_readonly("cast_inputs", &Signature::cast_inputs)
      .def_readonly("checks", &Signature::checks)
      .def_readonly("gives_flag", &Signature::gives_flag)
      .def_readonly("written", &Signature::written)
      .def_property_readonly("driver", &Signature::actual_driver)
      .def_property_readonly("device", [](const Signature& signature) { return text(signature.device); })
      .def_property_readonly("sources", sources, "The input, axis, scale and offset from which each symbol is found.")
      .def_property_readonly("optimal", optimal, "The symbols' values at each optimum.")
      .def_property_readonly("padding", padding_of, "The cost and the slack, if calls are padded to the optima.")
      .def("admits", &Signature::admits, "Whether the guards hold for these values of the symbols.", "values"_a)
      .def("profile_for", &Signature::profile_for, "The profile that runs a call with these values.", "values"_a)
      .def("profile_of_optimum", &Signature::profile_of_optimum, "The profile for one of the optima.", "optimum"_a)
      .def("describe", describe, "A binding's type, such as 'float16[1..8, 3, 224, 224]'.", "binding"_a)
      .def("describe_engine", describe_engine, "The types of the inputs and of the outputs that the engine has.")
      .def(
          "check",
          [](const Signature& signature, const Described& tensors) {
            return signature.check(arguments_of(tensors), {});
          },
          "The symbols' values for tensors of these dtypes and shapes. Raises unless they fit.", "tensors"_a)
      .def(
          "accepts",
          [](const Signature& signature, const Described& tensors) {
            return runtime::first_accepting(std::array{&signature}, arguments_of(tensors)).has_value();
          },
          "Whether tensors of these dtypes and shapes fit.", "tensors"_a)
      .def("__eq__", equals<Signature>, "other"_a)
      .def("__hash__", [](const Signature& signature) { return py::hash(py::str(signature.str())); })
      .def("__repr__", [](const Signature& signature) { return text("<Signature\n", signature.str(), ">"); })
      .def(py::pickle([](const Signature& signature) { return signature.str(); },
                      [](const std::string& source) { return Signature::parse(source); }));
  module.def(
      "first_accepting",
      [](const std::vector<const Signature*>& signatures, const Described& tensors) {
        if (std::ranges::count(signatures, nullptr) > 0) throw py::type_error("None is not a signature");
        return runtime::first_accepting(signatures, arguments_of(tensors));
      },
      "The index of the first signature whose shapes and guards take such tensors.", "signatures"_a, "tensors"_a);
}

void bind_profiles(py::module_& module) {
  using runtime::ShapeRange;
  py::class_<ShapeRange>(module, "ShapeRange", "The shapes that one tensor of an engine can have.")
      .def(py::init<Ints, std::vector<Ints>, Ints, std::vector<Ints>>(), "smallest"_a, "optimal"_a, "largest"_a,
           "ceilings"_a)
      .def_readonly("smallest", &ShapeRange::smallest)
      .def_readonly("optimal", &ShapeRange::optimal)
      .def_readonly("largest", &ShapeRange::largest)
      .def_readonly("ceilings", &ShapeRange::ceilings);
  module.def(
      "shape_range",
      [](const Shape& shape, const std::vector<Symbol>& symbols) { return runtime::shape_range(shape, symbols); },
      "The shapes that a tensor has over the symbols' ranges.", "shape"_a, "symbols"_a);
  module.def("optimization_profiles", runtime::optimization_profiles,
             "The profiles to build. Each has the smallest, optimal and largest shape of every input that changes.",
             "inputs"_a, "specialized"_a);
}

}  // namespace

void bind_signatures(py::module_& module) {
  module.attr("FLAG_NAME") = runtime::kFlagName;
  module.attr("SIZES_NAME") = runtime::kSizesName;
  module.attr("OPEN_SIZE") = runtime::kOpenSize;
  bind_binding(module);
  bind_symbol(module);
  bind_signature(module);
  bind_profiles(module);
}

}  // namespace trtcore::bindings
