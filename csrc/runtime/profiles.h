// Decides which shapes each optimisation profile of an engine takes. `Signature::profile_for` picks one for a call.
#pragma once

#include <array>

#include "runtime/signature.h"

namespace trtcore::runtime {

// The shapes that one tensor of an engine can have. A plan keeps them, so that its engine can be built again.
struct ShapeRange {
  Ints smallest;
  // One shape for each optimum.
  std::vector<Ints> optimal;
  Ints largest;
  // The largest shape for each optimum, if some profiles take less than the whole range.
  std::vector<Ints> ceilings;
};

// The smallest, optimal and largest shape of each input that changes, by its name.
using Profile = std::map<std::string, std::array<Ints, 3>>;

// A profile that is tuned for a size of 1 takes that size only as 1, which lets TensorRT use its kernels for vectors.
// There are no singles unless some other profile takes every size.
std::vector<Single> find_singles(std::span<const Symbol> symbols);

ShapeRange shape_range(const Shape& shape, std::span<const Symbol> symbols);

// The profiles to build, numbered as a signature numbers them. There are none if no input changes.
std::vector<Profile> optimization_profiles(const std::map<std::string, ShapeRange>& inputs, bool specialized);

}  // namespace trtcore::runtime
