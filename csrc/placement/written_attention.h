#pragma once

#include "graph/patterns.h"

namespace trtcore::placement {

// Attention that a model writes as two products with a softmax between them. Its operand `key` is transposed. It has
// no mask, since the operator treats a row that is all masked otherwise.
inline constexpr std::string_view kWrittenAttention = "trtcore.written_attention";

struct WrittenAttention {
  graph::Node node;
  // The nodes from the first product up to, but without, the second.
  std::vector<const graph::Node*> steps;
};

// Nothing unless `product` is the second product of such attention, and nothing else reads what lies between.
std::optional<WrittenAttention> written_attention(const graph::Graph& graph, const graph::Producers& producers,
                                                  const std::vector<int>& uses, const graph::Node& product);

}  // namespace trtcore::placement
