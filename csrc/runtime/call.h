// The tensors of one call, and their way to and from the addresses that an engine is bound to.
#pragma once

#include "runtime/cuda.h"

namespace trtcore::runtime {

// In the caller's memory. An input with no address is one whose elements are not read, and an output with none is not
// wanted.
struct Call {
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
  // Whether the last output is the flag of the engine's checks.
  bool has_flag = false;
  // For a padded engine, the elements of the last input.
  std::vector<std::int32_t> sizes = {};  // NOLINT(readability-redundant-member-init): as `Buffer::corner`
};

bool have_same_shapes(const Call& a, const Call& b);
// Gives the buffers the shapes that they have at these values of the symbols, and keeps their own as corners.
void pad(Call& call, const SymbolValues& bucket);
// Whether TensorRT can use the buffer where it is.
bool is_usable_in_place(const Buffer& buffer);
// Makes the buffer stand for other memory, which holds its whole shape.
void relocate(Buffer& buffer, void* address);
// Binds the call, and throws if the engine's outputs would not have the shapes that the caller allocated.
void bind_checked(DriverContext& context, const Call& call, void* scratch);
// These give the copies to and from the tensors that `bound` has at other addresses. Any other tensor's copy is empty.
std::vector<cuda::Copy> copies_in(const Call& call, const Call& bound);
std::vector<cuda::Copy> copies_out(const Call& call, const Call& bound);
void enqueue_copies(const std::vector<cuda::Copy>& copies, Stream stream);

}  // namespace trtcore::runtime
