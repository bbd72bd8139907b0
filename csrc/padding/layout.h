// Says where the true elements of a padded tensor lie.
#pragma once

#include <optional>

#include "padding/domain.h"

namespace trtcore::padding {

// The sizes that an axis was merged from, outermost first. Each is padded at its end, so the true elements of an axis
// of several factors have gaps between them. Only the first factor may be fixed.
using Factors = Shape;
// The factors of each axis.
using Layout = std::vector<Factors>;

// The factors of an axis that is merged from these.
Factors merged(const Layout& axes, const Domain& domain);
// The layout in which the true elements come first on every axis. Unsupported if the padded shape might be too small.
Layout plain_layout(const Shape& shape, const Domain& domain);
// The layout of the same memory under another shape, or nothing if the elements would have to move.
std::optional<Layout> reshaped(const Layout& layout, const Shape& shape, const Domain& domain);

}  // namespace trtcore::padding
