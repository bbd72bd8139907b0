// A libFuzzer target for the plan and the signature. Anything but a trtcore error is a finding.
#include <span>

#include "common/errors.h"
#include "runtime/plan.h"
#include "runtime/signature.h"

namespace {

using namespace trtcore;

// Makes the call that the signature asks for, and one that it must refuse.
void call(const runtime::Signature& signature) {
  SymbolValues symbols;
  for (const auto& symbol : signature.symbols) symbols[symbol.name] = symbol.optimal.front();
  std::vector<Ints> shapes;
  shapes.reserve(signature.inputs.size());
  std::vector<runtime::Argument> arguments;
  arguments.reserve(signature.inputs.size());
  for (const auto& input : signature.inputs) {
    arguments.push_back({input.dtype, shapes.emplace_back(evaluate(input.shape, symbols))});
  }
  const Ints passed(signature.passed.size(), 1);
  const SymbolValues found = signature.check(arguments, passed);
  signature.profile_for(found);
  for (const auto& output : signature.outputs) evaluate(output.shape, found);
  for (Ints& shape : shapes) {
    if (!shape.empty()) shape.back() = 12345;
  }
  signature.check(arguments, passed);
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, std::size_t size) {
  try {
    if (std::string_view(data, size).starts_with("trtcplan")) {
      runtime::Plan::parse(std::as_bytes(std::span(data, size)));
    } else {
      call(runtime::Signature::parse({data, size}));
    }
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): a refusal is the right answer
  }
  return 0;
}
