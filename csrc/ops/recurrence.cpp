// The operators for a half LSTM and GRU. Their kernel is for Hopper, and other devices call ATen's operators.
#include "kernels/recurrence.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "common/kernel_limits.h"
#include "ops/dispatcher.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

using runtime::Device;

// The operators' arguments. `first` has the first states, and for an LSTM the first cells.
struct Layers {
  Tensor input;
  std::vector<Tensor> first;
  std::vector<Tensor> parameters;
  bool has_biases;
  std::int64_t count;
  bool bidirectional;
  bool batch_first;

  std::int64_t gates() const { return first.size() == 2 ? 4 : 3; }
  int directions() const { return bidirectional ? 2 : 1; }
  std::int64_t units() const { return first.front().size(2); }
  int steps() const { return static_cast<int>(input.size(batch_first ? 1 : 0)); }
  int sequences() const { return static_cast<int>(input.size(batch_first ? 0 : 1)); }
  int parameters_each() const { return has_biases ? 4 : 2; }
  // The weights for the input and for the state, and then their biases.
  std::optional<Tensor> parameter(std::int64_t direction, int which) const {
    return which < parameters_each() ? std::optional(parameters[(direction * parameters_each()) + which])
                                     : std::nullopt;
  }
};

bool has_shape(const Tensor& x, const Ints& shape) { return std::ranges::equal(x.sizes(), shape); }

// Whatever else is wrong, `linear` refuses.
bool fits_kernel(const Layers& layers) {
  if (layers.input.dim() != 3 || layers.first.empty() || layers.first.front().dim() != 3 || layers.count < 1)
    return false;
  const std::int64_t units = layers.units();
  const std::int64_t rows = layers.gates() * units;
  const std::int64_t all = layers.count * layers.directions();
  const auto is_state = [&](const Tensor& x) { return has_shape(x, {all, layers.sequences(), units}); };
  bool fits = has_recurrence_kernel(dtype_of(layers.input), layers.input.size(0) * layers.input.size(1), units) &&
              std::ranges::all_of(layers.first, is_state) &&
              std::ssize(layers.parameters) == all * layers.parameters_each();
  for (std::int64_t at = 0; fits && at < std::ssize(layers.parameters); ++at) {
    const Tensor& each = layers.parameters[at];
    const std::int64_t which = at % layers.parameters_each();
    fits = which == 0 ? each.dim() == 2 && each.size(0) == rows
                      : has_shape(each, which == 1 ? Ints{rows, units} : Ints{rows});
  }
  return fits;
}

// Returns the output and the last of `first`, or nothing if the kernel cannot run these layers on their device.
std::vector<Tensor> in_kernel(const Layers& layers) {
  const Device device = device_of(layers.input).value_or(Device{});
  if (capability_of(device) != kHopper || !fits_kernel(layers)) return {};
  const DType dtype = dtype_of(layers.input);
  const std::int64_t units = layers.units();
  const std::int64_t blocks = units / kernels::kUnitsOfBlock;
  const std::string source =
      text("extern \"C\" __global__ void __launch_bounds__(kRecurrenceThreads, 1) __cluster_dims__(", blocks,
           ", 1, 1) run(const Recurrence job) { recur<", dtype, ",", units, ",", layers.gates(), ">(job); }");
  const std::int64_t clusters = layers.directions() * divided_up(layers.sequences(), kernels::kSequencesOfCluster);
  const runtime::cuda::Grid grid{clusters * blocks, kernels::kRecurrenceThreads, 0, true};
  if (!admits_clusters(source, device, grid)) return {};

  std::vector<Tensor> results{layers.input};
  std::vector<std::shared_ptr<void>> kept;
  const auto address = [&](const std::optional<Tensor>& x) {
    return kept.emplace_back(readable(x, dtype, device)).get();
  };
  // The addresses of the first states and cells, and then of the last.
  std::array<void*, 4> states{};
  for (std::size_t at = 0; at < layers.first.size(); ++at) {
    states.at(at) = address(layers.first[at]);
    states.at(at + 2) =
        results.emplace_back(allocate({layers.count * layers.directions(), layers.sequences(), units}, dtype, device))
            .data_ptr();
  }
  for (std::int64_t layer = 0; layer < layers.count; ++layer) {
    const auto direction = [&](int backward) -> kernels::Direction {
      const std::int64_t at = (layer * layers.directions()) + backward;
      const auto state = [&](int which) -> void* {
        auto* const all = static_cast<std::uint16_t*>(states.at(which));
        return all != nullptr ? all + (at * layers.sequences() * units) : nullptr;
      };
      const Tensor drives =
          aten("linear", results.front(), layers.parameters[at * layers.parameters_each()], layers.parameter(at, 2));
      return {address(drives),
              address(layers.parameter(at, 1)),
              address(layers.parameter(at, 3)),
              state(0),
              state(1),
              state(2),
              state(3)};
    };
    const Tensor output =
        allocate({layers.input.size(0), layers.input.size(1), layers.directions() * units}, dtype, device);
    kernels::Recurrence job{direction(0),
                            layers.bidirectional ? direction(1) : kernels::Direction{},
                            output.data_ptr(),
                            layers.directions(),
                            layers.steps(),
                            layers.sequences(),
                            layers.batch_first ? 1 : layers.sequences(),
                            layers.batch_first ? layers.steps() : 1};
    launch(source, device, grid, {&job});
    kept.resize(layers.first.size());
    results.front() = output;
  }
  return results;
}

Tensor dense(StableIValue result) { return torch::stable::contiguous(tensor_in(result)); }

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
std::tuple<Tensor, Tensor, Tensor> lstm(Tensor input, std::vector<Tensor> hx, std::vector<Tensor> params,
                                        bool has_biases, std::int64_t num_layers, bool bidirectional,
                                        bool batch_first) {
  if (hx.size() != 2) throw InputError("an LSTM takes its first states and its first cells");
  if (const auto own = in_kernel({input, hx, params, has_biases, num_layers, bidirectional, batch_first}); !own.empty())
    return {own[0], own[1], own[2]};
  const auto results =
      dispatch("lstm.input", input, hx, params, has_biases, num_layers, 0.0, false, bidirectional, batch_first);
  return {dense(results[0]), dense(results[1]), dense(results[2])};
}

std::tuple<Tensor, Tensor> gru(Tensor input, Tensor hx, std::vector<Tensor> params, bool has_biases,
                               std::int64_t num_layers, bool bidirectional, bool batch_first) {
  if (const auto own = in_kernel({input, {hx}, params, has_biases, num_layers, bidirectional, batch_first});
      !own.empty())
    return {own[0], own[1]};
  const auto results =
      dispatch("gru.input", input, hx, params, has_biases, num_layers, 0.0, false, bidirectional, batch_first);
  return {dense(results[0]), dense(results[1])};
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def(
      "lstm(Tensor input, Tensor[] hx, Tensor[] params, bool has_biases, int num_layers, bool bidirectional, bool "
      "batch_first) -> (Tensor, Tensor, Tensor)");
  library.def(
      "gru(Tensor input, Tensor hx, Tensor[] params, bool has_biases, int num_layers, bool bidirectional, bool "
      "batch_first) -> (Tensor, Tensor)");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("lstm", TORCH_BOX(&lstm));
  library.impl("gru", TORCH_BOX(&gru));
}

}  // namespace trtcore::ops
