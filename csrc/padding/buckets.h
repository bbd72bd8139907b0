#pragma once

#include "network/network.h"
#include "padding/domain.h"

namespace trtcore::padding {

// The fixed sizes in which a network's calls run, with what the runtime needs to choose among them.
struct Buckets {
  // The optimal sizes come first.
  std::vector<SymbolValues> sizes;
  // A call takes the bucket of least cost that holds it, unless that is over `slack` times its own. Then the general
  // profile is faster. A slack of 0 means that every call takes a bucket.
  Size cost;
  std::int64_t slack = 0;
};

// Chooses a few buckets that make calls of all sizes fast on average. `network` is not yet padded.
Buckets choose_buckets(const net::Network& network, const std::vector<SymbolValues>& optima, const Domain& domain);

}  // namespace trtcore::padding
