#pragma once

#include "common/size.h"

namespace trtcore {

// The least and the greatest value of a size. `Size::bounds` is too wide where a symbol occurs twice, as in
// `n - n / 2`, so this tries values. The result may still be too wide if the size does not grow with its symbols.
Interval extremes(const Size& size, const SymbolRanges& ranges);

}  // namespace trtcore
