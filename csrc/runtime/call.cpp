#include "runtime/call.h"

#include <algorithm>
#include <cstdint>

#include "common/errors.h"
#include "runtime/lane.h"

namespace trtcore::runtime {

bool have_same_shapes(const Call& a, const Call& b) {
  return std::ranges::equal(a.inputs, b.inputs, {}, &Buffer::shape, &Buffer::shape);
}

bool is_aligned(const Buffer& buffer) {
  return buffer.address != nullptr && reinterpret_cast<std::uintptr_t>(buffer.address) % kAlignment == 0;
}

void bind_checked(DriverContext& context, const Call& call, void* scratch) {
  const std::vector<Ints> shapes = context.bind(call.inputs, call.outputs, scratch);
  for (std::size_t index = 0; index < call.outputs.size(); ++index) {
    const Buffer& output = call.outputs[index];
    if (shapes.at(index) == output.shape) continue;
    throw ExecutionError("the engine gives '", output.binding->name, "' the shape ", to_shape(shapes[index]),
                         ", where the model gives ", to_shape(output.shape));
  }
}

void copy_in(const Call& call, const Call& bound, Stream stream) {
  for (std::size_t index = 0; index < call.inputs.size(); ++index) {
    const Buffer& input = call.inputs[index];
    void* const own = bound.inputs[index].address;
    if (input.address != nullptr && input.address != own) cuda::copy(own, input.address, input.bytes(), stream);
  }
}

void copy_out(const Call& call, const Call& bound, Stream stream) {
  for (std::size_t index = 0; index < call.outputs.size(); ++index) {
    const Buffer& output = call.outputs[index];
    const void* const own = bound.outputs[index].address;
    if (output.address != nullptr && output.address != own) cuda::copy(output.address, own, output.bytes(), stream);
  }
}

}  // namespace trtcore::runtime
