#include "runtime/call.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "common/errors.h"
#include "runtime/lane.h"

namespace trtcore::runtime {
namespace {

static_assert(cuda::Copy::kMostAxes + 1 == kMostPaddedAxes);

void pad(Buffer& buffer, const SymbolValues& bucket) {
  Ints padded = evaluate(buffer.binding->shape, bucket);
  if (padded == buffer.shape) return;
  if (!std::ranges::equal(buffer.shape, padded, std::less_equal<>())) {
    throw ExecutionError("'", buffer.binding->name, "' of shape ", to_shape(buffer.shape), " exceeds its bucket");
  }
  buffer.corner = std::exchange(buffer.shape, std::move(padded));
}

// The copy from the caller's tensor to the same corner of `own`.
cuda::Copy copy_to(void* own, const Buffer& given) {
  if (given.address == nullptr || given.address == own) return {};
  if (given.corner.empty()) return {own, given.address, given.bytes()};
  cuda::Copy copy{own, given.address, item_size(given.binding->dtype)};
  std::size_t dense = copy.row_bytes;
  std::size_t padded = copy.row_bytes;
  for (std::size_t axis = given.shape.size(); axis-- > 0;) {
    const auto size = static_cast<std::size_t>(given.corner[axis]);
    // A row reaches as far as the innermost axis that is padded.
    if (dense == padded) {
      copy.row_bytes *= size;
    } else if (size != 1) {
      copy.axes.at(copy.axis_count++) = {size, padded, dense};
    }
    dense *= size;
    padded *= given.shape[axis];
  }
  return copy;
}

cuda::Copy reversed(cuda::Copy copy) {
  std::swap(copy.destination, copy.source);
  for (cuda::Copy::Axis& axis : copy.axes) std::swap(axis.destination_stride, axis.source_stride);
  return copy;
}

}  // namespace

bool have_same_shapes(const Call& a, const Call& b) {
  return std::ranges::equal(a.inputs, b.inputs, {}, &Buffer::shape, &Buffer::shape);
}

void pad(Call& call, const SymbolValues& bucket) {
  for (Buffer& input : call.inputs) pad(input, bucket);
  for (Buffer& output : call.outputs) pad(output, bucket);
}

bool is_usable_in_place(const Buffer& buffer) {
  const auto address = reinterpret_cast<std::uintptr_t>(buffer.address);
  return address != 0 && address % kAlignment == 0 && buffer.corner.empty();
}

void relocate(Buffer& buffer, void* address) {
  buffer.address = address;
  buffer.corner.clear();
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

std::vector<cuda::Copy> copies_in(const Call& call, const Call& bound) {
  std::vector<cuda::Copy> copies;
  copies.reserve(call.inputs.size() + call.sizes.size());
  for (std::size_t at = 0; at < call.inputs.size(); ++at) {
    copies.push_back(copy_to(bound.inputs[at].address, call.inputs[at]));
  }
  for (std::size_t at = 0; at < call.sizes.size(); ++at) {
    copies.push_back(cuda::Copy::of_word(static_cast<std::int32_t*>(bound.inputs.back().address) + at, call.sizes[at]));
  }
  return copies;
}

std::vector<cuda::Copy> copies_out(const Call& call, const Call& bound) {
  std::vector<cuda::Copy> copies;
  copies.reserve(call.outputs.size());
  for (std::size_t at = 0; at < call.outputs.size(); ++at) {
    copies.push_back(reversed(copy_to(bound.outputs[at].address, call.outputs[at])));
  }
  return copies;
}

void enqueue_copies(const std::vector<cuda::Copy>& copies, Stream stream) {
  for (const cuda::Copy& copy : copies) {
    if (copy.bytes() > 0) cuda::copy(copy, stream);
  }
}

}  // namespace trtcore::runtime
