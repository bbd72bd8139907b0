#include "runtime/driver_policy.h"

#include "common/errors.h"

namespace trtcore::runtime {

Use use_for(const Signature& signature, std::size_t profile) {
  if (!signature.cuda_graphs) return Use::Direct;
  return signature.has_one_shape(profile) ? Use::Captured : Use::Staged;
}

ContextSettings context_settings(const Signature& signature, std::size_t profile, Use use,
                                 std::size_t engine_profiles) {
  // An engine whose buckets serve every call is built without the general profile.
  if (signature.padding && engine_profiles == signature.optimum_count()) {
    if (profile == 0) throw LoadError("no bucket of the engine holds this call");
    return {static_cast<std::int32_t>(profile - 1), true};
  }
  // An engine that reads no tensor of changing shape has just one profile.
  const std::size_t own = engine_profiles > 1 ? profile : 0;
  // A specialised profile gets kernels for its one shape, with or without CUDA graphs.
  const bool is_specialized = own > 0 && signature.has_one_shape(own);
  return {static_cast<std::int32_t>(own), use == Use::Captured || is_specialized};
}

std::string describe_refused_shapes(const NamedShapes& inputs, const std::string& reason) {
  std::string given;
  for (const auto& [name, shape] : inputs) given += text(given.empty() ? "'" : ", '", name, "' ", to_shape(shape));
  return text("the model does not take the shapes ", given, ": ", reason);
}

}  // namespace trtcore::runtime
