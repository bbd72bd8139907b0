// Lower precision in two steps: choose a treatment for each node of the whole graph, then rewrite an engine's part.
#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "graph/quantization.h"

namespace trtcore::graph {

// How the model's source made a value float32. In a float32 model `to(torch.float32)` and `to(x.dtype)` look alike,
// so such a cast is taken to end a stretch that an earlier one began.
enum class Cast : std::uint8_t { Widens, WidensOrRestores, Restores };

struct PrecisionRequest {
  // What float32 becomes.
  DType narrow = DType::Float32;
  Format format = Format::None;
  // The largest finite magnitude that was seen, by value.
  std::map<int, double> peaks;
  std::map<int, Cast> casts;
  // The nodes that stay as they are.
  std::set<int> kept;
};

// Sets each node's treatment. Gives the nodes that keep precision for their values or their form, with the reason.
std::map<int, std::string> choose_treatments(Graph& graph, const PrecisionRequest& request);

// Makes a convolution that computes in float16 take its operands as float32. TensorRT would sum them in float16.
void widen_sum(Node& convolution);

// Adds the casts, and rewrites the quantised layers. Inputs and outputs keep their dtypes.
void apply_treatments(Graph& graph);

// An argument of attention: its float32 mask is to be brought into the range of the query's type.
inline constexpr std::string_view kNarrowMask = "narrow_mask";

}  // namespace trtcore::graph
