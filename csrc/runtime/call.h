// The tensors of one call, and their way to and from the addresses that an engine is bound to.
#pragma once

#include "runtime/driver.h"

namespace trtcore::runtime {

// In the caller's memory. An input with no address is one whose elements are not read, and an output with none is not
// wanted.
struct Call {
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  // Whether the last output is the flag of the engine's checks.
  bool has_flag = false;
};

bool have_same_shapes(const Call& a, const Call& b);
// Whether TensorRT can use the buffer where it is.
bool is_aligned(const Buffer& buffer);
// Binds the call, and throws if the engine's outputs would not have the shapes that the caller allocated.
void bind_checked(DriverContext& context, const Call& call, void* scratch);
// These copy the tensors that `bound` has at other addresses.
void copy_in(const Call& call, const Call& bound, Stream stream);
void copy_out(const Call& call, const Call& bound, Stream stream);

}  // namespace trtcore::runtime
