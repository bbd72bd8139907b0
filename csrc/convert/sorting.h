#pragma once

#include <utility>

#include "convert/op.h"

namespace trtcore::convert {

// Each row of a matrix of indices in rising order, and where each came from. Ties are in no set order.
std::pair<Tensor, Tensor> sort_rows(const Tensor& rows);

}  // namespace trtcore::convert
