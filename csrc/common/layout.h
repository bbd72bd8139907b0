#pragma once

#include "common/dtype.h"
#include "common/size.h"

namespace trtcore {

// Whether an engine can take or return an image (batch, channels, height, width) with its channels last in memory.
inline bool fits_channels_last(DType dtype, const Shape& shape) {
  // TensorRT's format pads the channels to a multiple of this.
  constexpr std::int64_t kChannelGroup = 8;
  return is_half(dtype) && shape.size() == 4 && shape[1].known() && shape[1].value() % kChannelGroup == 0;
}

}  // namespace trtcore
