// A rough model of the time that a network takes, for comparing sizes with one another. Its unit is one
// multiplication of a large float16 product.
#pragma once

#include "network/network.h"

namespace trtcore::padding {

struct Cost {
  // What a replayed CUDA graph takes however small its tensors are.
  std::int64_t floor = 0;
  // What comes on top of that.
  Size work;
  // The bytes of the inputs and outputs.
  Size bytes;
};

Cost cost_of(const net::Network& network);

}  // namespace trtcore::padding
