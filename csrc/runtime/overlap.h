// Whether tensors share memory, which matters to a program that writes its inputs.
#pragma once

#include <cstddef>
#include <cstdint>

#include "common/size.h"

namespace trtcore::runtime {

// Where the elements of a tensor lie. Strides count elements, and are never negative.
struct Footprint {
  std::uintptr_t address;
  std::size_t item_size;
  Ints sizes;
  Ints strides;
};

// Whether two elements may lie in one place, as those of an expanded tensor do.
bool overlaps_itself(const Footprint& x);
// Whether the two may have a byte in common. Parts of one tensor that merely interleave, as its columns do, have none.
bool overlap(const Footprint& a, const Footprint& b);

}  // namespace trtcore::runtime
