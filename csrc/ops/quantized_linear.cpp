// The operator for a linear layer in int8 or float8. Its kernels are for Hopper. A saved module must run anywhere, so
// other devices compute the same in PyTorch's operators.
#include "kernels/quantized_linear.h"

#include <torch/csrc/stable/ops.h>

#include <algorithm>

#include "common/kernel_limits.h"
#include "ops/dispatcher.h"
#include "ops/kernel_support.h"

namespace trtcore::ops {
namespace {

namespace cuda = runtime::cuda;
using kernels::Activation;
using runtime::Device;

constexpr int kHopper = 90;

// The operator's arguments, and the device on which it runs.
struct Layer {
  Tensor input;
  Tensor weight;
  Tensor scale;
  std::optional<Tensor> bias;
  std::optional<Tensor> smoothing;
  double step;
  Activation activation;
  Device device;
};

Tensor in_pytorch(const Layer& layer) {
  const DType dtype = dtype_of(layer.input);
  const DType narrow = dtype_of(layer.weight);
  const auto as = [&](const Tensor& x, DType type) { return conform(x, type, layer.device); };
  const auto wide = [&](const Tensor& x) { return as(x, DType::Float32); };
  const auto number = [&](double value) {
    return torch::stable::fill_(allocate({}, DType::Float32, layer.device), value);
  };
  const double largest = narrow == DType::Int8 ? 127 : 448;
  const Tensor x = layer.smoothing ? aten("mul.Tensor", wide(layer.input), wide(*layer.smoothing)) : wide(layer.input);
  const Tensor peaks = aten("maximum", torch::stable::amax(aten("abs", x), 1, true), number(kernels::kSmallestPeak));
  const Tensor steps = layer.step > 0 ? number(layer.step) : aten("div.Tensor", peaks, number(largest));
  const Tensor lowest = number(narrow == DType::Int8 ? -largest - 1 : -largest);
  const Tensor within = aten("minimum", aten("maximum", aten("div.Tensor", x, steps), lowest), number(largest));
  const Tensor elements = narrow == DType::Int8 ? aten("round", within) : wide(as(within, narrow));
  const Tensor scales = torch::stable::reshape(wide(layer.scale), {-1, 1});
  const Tensor sums = aten("linear", as(aten("mul.Tensor", elements, steps), dtype),
                           as(aten("mul.Tensor", wide(as(layer.weight, narrow)), scales), dtype),
                           layer.bias ? std::optional(as(*layer.bias, dtype)) : std::nullopt);
  if (layer.activation == Activation::Gelu) return aten("gelu", sums, std::string("tanh"));
  return layer.activation == Activation::Relu ? aten("relu", sums) : sums;
}

// The width of tiles with which the busiest multiprocessor is done soonest. Times are in terms of one column.
int tile_columns(std::int64_t rows, std::int64_t columns, std::int64_t terms, Activation activation,
                 int multiprocessors) {
  const std::int64_t writing = activation == Activation::Gelu ? 400 : 200;
  return std::ranges::min({256, 192, kernels::kNarrowTile}, {}, [&](std::int64_t width) {
    const std::int64_t tiles =
        divided_up(divided_up(rows, kernels::kTileRows) * divided_up(columns, width), multiprocessors);
    // Narrow tiles wait longer for their loads, but only the last is written with nothing to multiply meanwhile.
    return width *
           (width == kernels::kNarrowTile ? (tiles * terms * 10 / 9) + (2 * writing) : tiles * (terms + writing));
  });
}

// The source of `multiply` in kernels/quantized_linear.h. The instruction names each of its registers.
std::string multiplier(DType narrow, int columns) {
  const bool is_int8 = narrow == DType::Int8;
  const int count = columns / 2;
  std::string names;
  std::string operands;
  for (int at = 0; at < count; ++at) {
    names += text(at > 0 ? ",%" : "%", at);
    operands += text(at > 0 ? "," : "", is_int8 ? R"("+r")" : R"("+f")", "(sums[", at, "])");
  }
  return text("[](auto& sums, auto rows, auto weights, int adds) { asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %",
              count + 2, ", 0; wgmma.mma_async.sync.aligned.m64n", columns,
              is_int8 ? "k32.s32.s8.s8 {" : "k32.f32.e4m3.e4m3 {", names, "}, %", count, ", %", count + 1,
              is_int8 ? ", p" : ", p, 1, 1", "; }\" : ", operands, R"( : "l"(rows), "l"(weights), "r"(adds)); })");
}

Tensor on_hopper(const Layer& layer) {
  const Device device = layer.device;
  const DType dtype = dtype_of(layer.input);
  const DType narrow = dtype_of(layer.weight);
  const auto rows = static_cast<int>(layer.input.size(0));
  const auto columns = static_cast<int>(layer.weight.size(0));
  const auto terms = static_cast<int>(layer.weight.size(1));
  const auto input = readable(layer.input, dtype, device);
  const auto weight = readable(layer.weight, narrow, device);
  const auto scale = readable(layer.scale, DType::Float32, device);
  const auto bias = readable(layer.bias, DType::Float32, device);
  const auto smoothing = readable(layer.smoothing, DType::Float32, device);
  const Tensor elements = allocate({rows, terms}, narrow, device);
  const Tensor steps = allocate({rows}, DType::Float32, device);
  Tensor result = allocate({rows, columns}, dtype, device);
  const auto floats = [](void* address) { return static_cast<float*>(address); };

  kernels::Rounding rounding{input.get(),
                             floats(smoothing.get()),
                             elements.data_ptr(),
                             floats(steps.data_ptr()),
                             static_cast<float>(layer.step),
                             rows,
                             terms};
  const auto warps = divided_up(terms, std::int64_t{kernels::kWarp} * kernels::kRunsOfThread * kernels::kTermsInRun);
  const std::int64_t together = std::max<std::int64_t>(kernels::kWarpsOfBlock / warps, 1);
  const cuda::Grid grid{divided_up(rows, together), together * warps * kernels::kWarp, 0, true};
  launch(text("extern \"C\" __global__ void __launch_bounds__(1024) run(const Rounding job) { round_rows<", dtype, ",",
              narrow, ",", together, ",", warps, ">(job); }"),
         device, grid, {&rounding});

  const cuda::DeviceScope scope(device.index);
  const int multiprocessors = cuda::multiprocessors(device.index);
  const int width = tile_columns(rows, columns, terms, layer.activation, multiprocessors);
  kernels::Product product{{}, {}, {}, rounding.steps, floats(scale.get()), floats(bias.get()), rows, columns, terms};
  cuda::describe_matrix(&product.elements, rounding.elements, 1, rows, terms, kernels::kTileRows);
  cuda::describe_matrix(&product.weights, weight.get(), 1, columns, terms, width);
  cuda::describe_matrix(&product.result, result.data_ptr(), 2, rows, columns, kernels::kGroupRows);
  const std::int64_t tiles = divided_up(rows, kernels::kTileRows) * divided_up(columns, width);
  launch(text("extern \"C\" __global__ void __launch_bounds__(kProductThreads, 1) ",
              "run(const __grid_constant__ Product job) { multiply_tiles<", dtype, ",", narrow, ",", width,
              ",Activation(", static_cast<int>(layer.activation), ")>(job, ", multiplier(narrow, width), "); }"),
         device,
         {std::min<std::int64_t>(tiles, multiprocessors), kernels::kProductThreads, kernels::kSharedBytes, true},
         {&product});
  return result;
}

// NOLINTBEGIN(performance-unnecessary-value-param): the stable ABI boxes kernels that take values
Tensor quantized_linear(Tensor input, Tensor weight, Tensor scale, std::optional<Tensor> bias,
                        std::optional<Tensor> smoothing, double step, std::string activation) {
  const auto fits = [&](const std::optional<Tensor>& each, int axis) {
    return !each || each->numel() == weight.size(axis);
  };
  const std::optional<Device> device = device_of(input);
  if (!device || input.dim() != 2 || weight.dim() != 2 || input.size(1) != weight.size(1) ||
      !has_quantized_kernel(dtype_of(input), dtype_of(weight), input.size(0), weight.size(0), weight.size(1)) ||
      !fits(scale, 0) || !fits(bias, 0) || !fits(smoothing, 1)) {
    throw InputError("trtcore's kernel does not take these rows with these weights");
  }
  const Layer layer{input,  weight, scale, bias, smoothing, step, activation_named(activation, {"relu", "gelu"}),
                    *device};
  if (!input.is_cuda()) return in_pytorch(layer);
  return cuda::capability(device->index) == kHopper ? on_hopper(layer) : in_pytorch(layer);
}
// NOLINTEND(performance-unnecessary-value-param)

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(trtcore, library) {
  library.def(
      "quantized_linear(Tensor input, Tensor weight, Tensor scale, Tensor? bias, Tensor? smoothing, float step, "
      "str activation) -> Tensor");
}

STABLE_TORCH_LIBRARY_IMPL(trtcore, CompositeExplicitAutograd, library) {
  library.impl("quantized_linear", TORCH_BOX(&quantized_linear));
}

}  // namespace trtcore::ops
