// Each function registers the converters of the file with its name.
#pragma once

#include "convert/op.h"

namespace trtcore::convert {

void add_activations(Registry& registry);
void add_arithmetic(Registry& registry);
void add_attention(Registry& registry);
void add_bitwise(Registry& registry);
void add_comparisons(Registry& registry);
void add_convolutions(Registry& registry);
void add_creation(Registry& registry);
void add_functions(Registry& registry);
void add_indexing(Registry& registry);
void add_matrices(Registry& registry);
void add_normalizations(Registry& registry);
void add_padding(Registry& registry);
void add_pooling(Registry& registry);
void add_recurrent(Registry& registry);
void add_reductions(Registry& registry);
void add_resampling(Registry& registry);
void add_scans(Registry& registry);
void add_scatters(Registry& registry);
void add_searching(Registry& registry);
void add_sorting(Registry& registry);
void add_strided(Registry& registry);
void add_views(Registry& registry);

inline Registry every_family() {
  Registry registry;
  add_activations(registry);
  add_arithmetic(registry);
  add_attention(registry);
  add_bitwise(registry);
  add_comparisons(registry);
  add_convolutions(registry);
  add_creation(registry);
  add_functions(registry);
  add_indexing(registry);
  add_matrices(registry);
  add_normalizations(registry);
  add_padding(registry);
  add_pooling(registry);
  add_recurrent(registry);
  add_reductions(registry);
  add_resampling(registry);
  add_scans(registry);
  add_scatters(registry);
  add_searching(registry);
  add_sorting(registry);
  add_strided(registry);
  add_views(registry);
  return registry;
}

}  // namespace trtcore::convert
