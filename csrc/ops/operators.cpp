// The operators that compiled modules call. Their schemas are frozen, since saved files hold them.
#include <torch/csrc/stable/library.h>

#include "common/errors.h"
#include "ops/admission.h"
#include "ops/hooks.h"
#include "ops/registry.h"

namespace trtcore::ops {
namespace {

using runtime::Binding;
using runtime::Signature;

// Checks the call, and warns once if an input has to move.
SymbolValues admit(Site& site, const std::vector<Tensor>& inputs, const Ints& sizes) {
  const Signature& signature = site.signature();
  std::vector<runtime::Argument> arguments;
  arguments.reserve(inputs.size());
  for (const Tensor& input : inputs) {
    const auto shape = input.sizes();
    arguments.push_back({dtype_of(input), {shape.data(), shape.size()}});
  }
  SymbolValues symbols = signature.check(arguments, sizes);
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    const Binding& binding = signature.inputs[index];
    if (inputs[index].layout() != torch::headeronly::Layout::Strided) {
      throw InputError("input '", binding.name, "' must be dense, but is sparse. Convert it with .to_dense().");
    }
    if (arguments[index].dtype != binding.dtype) require_convertible(inputs[index], binding.dtype, binding.name);
    const auto device = device_of(inputs[index]);
    if (!binding.bound || device == signature.device || !site.first_move()) continue;
    warn(text("input '", binding.name, "' is on ", device ? text(*device) : "another device", " and is copied to ",
              signature.device, " in every call. Move it there to save the copy."));
  }
  require_writable(signature, inputs);
  return symbols;
}

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
std::vector<Tensor> execute(Tensor plan, std::string signature_text, std::vector<Tensor> inputs, Ints sizes) {
  const auto owner = site_for(plan, signature_text);
  Site& site = owner->placed(inputs);
  const Signature& signature = site.signature();
  const SymbolValues symbols = admit(site, inputs, sizes);
  runtime::Engine& engine = site.engine(plan);
  const runtime::Device memory = engine.memory();

  std::vector<void*> sources(inputs.size());
  for (std::size_t index = 0; index < inputs.size(); ++index) {
    if (!signature.inputs[index].bound) continue;
    inputs[index] = conform(inputs[index], signature.inputs[index].dtype, memory);
    sources[index] = inputs[index].data_ptr();
  }
  std::vector<Tensor> outputs;
  const auto add_output = [&](DType dtype, const Ints& shape) {
    return outputs.emplace_back(allocate(shape, dtype, memory)).data_ptr();
  };
  if (signature.open) {
    engine.run_open(sources, add_output, symbols, current_stream(memory));
  } else {
    std::vector<void*> destinations;
    destinations.reserve(signature.outputs.size());
    for (const Binding& output : signature.outputs) {
      destinations.push_back(add_output(output.dtype, evaluate(output.shape, symbols)));
    }
    engine.run(sources, destinations, symbols, current_stream(memory));
  }
  if (memory != signature.device) {
    for (Tensor& output : outputs) output = conform(output, dtype_of(output), signature.device);
  }
  return outputs;
}

// The checks alone, for the entry of a program that is more than one engine. `anchor` is any byte of the
// program's own, which the parsed signature lives and dies with.
void check(Tensor anchor, std::string signature_text, std::vector<Tensor> inputs) {
  const auto owner = site_for(anchor, signature_text);
  admit(owner->placed(inputs), inputs, {});
}

// The form of `check` for TorchScript, which drops a call whose result is unused. Unless `required`, a call that
// does not fit gives false, so that another program can be tried.
bool admits(Tensor anchor, std::string signature_text, std::vector<Tensor> inputs, bool required) {
  const auto owner = site_for(anchor, signature_text);
  try {
    admit(owner->placed(inputs), inputs, {});
    return true;
  } catch (const InputError&) {
    if (required) throw;
    return false;
  }
}

// The rule of cast_inputs, for callers that convert an input themselves.
void check_cast(Tensor input, std::string dtype, std::string name) {
  require_convertible(input, parse_dtype(dtype), name);
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY(trtcore, library) {
  library.def("execute(Tensor plan, str signature, Tensor[] inputs, SymInt[] sizes) -> Tensor[]");
  library.def("check(Tensor anchor, str signature, Tensor[] inputs) -> ()");
  library.def("admits(Tensor anchor, str signature, Tensor[] inputs, bool required) -> bool");
  library.def("check_cast(Tensor input, str dtype, str name) -> ()");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("execute", TORCH_BOX(&execute));
  library.impl("check", TORCH_BOX(&check));
  library.impl("admits", TORCH_BOX(&admits));
  library.impl("check_cast", TORCH_BOX(&check_cast));
}

}  // namespace trtcore::ops
