#pragma once

#include "network/network.h"

namespace trtcore::padding {

// Reads the sizes back out of the layers that `net::Builder::sizes` wrote for them.
class StatedSizes {
 public:
  explicit StatedSizes(const net::Network& network);

  // The start or the stride of a slice, which is either the named attribute or that input.
  Shape of(const net::Layer& layer, const std::string& attribute, std::size_t input) const;

 private:
  Shape held_by(int tensor) const;

  const net::Network& network_;
  std::map<int, const net::Layer*> producers_;
};

}  // namespace trtcore::padding
