#pragma once

#include "network/network.h"
#include "padding/domain.h"

namespace trtcore::padding {

// A network that computes a call inside the tensors of a larger one. Its last input is an int32 vector with the true
// values of `symbols`. The true elements of each input and output come first on every axis, and what the rest of an
// input holds has no effect on them.
//
// Throws Unsupported, with the operator and the reason, unless every layer is known to allow that.
net::Network pad(const net::Network& network, const std::vector<std::string>& symbols, const Domain& domain,
                 const net::Limits& limits);

}  // namespace trtcore::padding
