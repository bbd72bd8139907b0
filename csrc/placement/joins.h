// An image whose channels are no multiple of 8, or are float32, crosses a boundary as rows of pixels. An engine that
// joined or split it as an image would transpose it there and back.
#pragma once

#include "placement/rewriter.h"

namespace trtcore::placement {

// Keeps a node that joins or splits such images along their channels, as one that works on the rows. Returns false,
// having done nothing, for any other node.
bool keep_in_rows_of_pixels(Rewriter& rewriter, const graph::Node& node);

}  // namespace trtcore::placement
