#include "ops/tiles.h"

#include <algorithm>
#include <map>

#include "common/errors.h"
#include "kernels/tiles.h"

namespace trtcore::ops {
namespace {

namespace cuda = runtime::cuda;
using kernels::Activation;

// The arguments of `Tiles` in kernels/tiles.h.
struct Tiling {
  int columns;
  bool takes_turns;
  // The time of its products, relative to that of the widest. Narrow tiles wait longer for their loads.
  double slowness = 1;
};

std::int64_t count_of(const ProductOperands& given, const Tiling& tiling) {
  return divided_up(given.rows, kernels::kTileRows) * divided_up(given.columns, tiling.columns);
}

// The tiling with which the busiest multiprocessor is done soonest. The numbers are fitted to timings on an H200.
Tiling fastest_tiling(const ProductOperands& given, int multiprocessors) {
  std::vector<Tiling> tilings{{256, false}, {192, false}, {128, true, 1.05}, {64, true, 1.2}};
  // With scales, these sums do not fit the registers.
  if (is_half(given.stored)) tilings.push_back({192, true});
  // Times are in those of one byte of one column's terms.
  const double bytes = (is_half(given.stored) ? 2.0 : 1.0) * given.terms;
  const double writing = given.activation == Activation::Gelu || given.activation == Activation::TanhGelu ? 400 : 200;
  return std::ranges::min(tilings, {}, [&](const Tiling& each) {
    const auto tiles = static_cast<double>(divided_up(count_of(given, each), multiprocessors));
    // When the groups take turns, only the last tile is written with nothing to multiply meanwhile.
    return each.columns * ((tiles * bytes * each.slowness) + ((each.takes_turns ? 2 : tiles) * writing));
  });
}

// The source of `multiply` in kernels/tiles.h. The instruction names each of its registers.
std::string multiplier(DType stored, int columns) {
  static const std::map<DType, std::pair<std::string, std::string>> forms{
      {DType::Int8, {"k32.s32.s8.s8", ""}},
      {DType::Float8E4M3, {"k32.f32.e4m3.e4m3", ", 1, 1"}},
      {DType::Float16, {"k16.f32.f16.f16", ", 1, 1, 0, 0"}},
      {DType::BFloat16, {"k16.f32.bf16.bf16", ", 1, 1, 0, 0"}}};
  const auto& [types, options] = forms.at(stored);
  const int count = columns / 2;
  std::string names;
  std::string operands;
  for (int at = 0; at < count; ++at) {
    names += text(at > 0 ? ",%" : "%", at);
    operands += text(at > 0 ? "," : "", stored == DType::Int8 ? R"("+r")" : R"("+f")", "(sums[", at, "])");
  }
  return text("[](auto& sums, auto rows, auto weights, int adds) { asm volatile(\"{ .reg .pred p; setp.ne.b32 p, %",
              count + 2, ", 0; wgmma.mma_async.sync.aligned.m64n", columns, types, " {", names, "}, %", count, ", %",
              count + 1, ", p", options, "; }\" : ", operands, R"( : "l"(rows), "l"(weights), "r"(adds)); })");
}

}  // namespace

Tensor product_in_tiles(const ProductOperands& given, runtime::Device device) {
  Tensor result = allocate({given.rows, given.columns}, given.dtype, device);
  const cuda::DeviceScope scope(device.index);
  const int multiprocessors = cuda::multiprocessors(device.index);
  const Tiling tiling = fastest_tiling(given, multiprocessors);
  const unsigned bytes = is_half(given.stored) ? 2 : 1;
  kernels::Product job{{}, {}, {}, {}, given.steps, given.scales, given.bias, given.rows, given.columns, given.terms};
  cuda::describe_matrix(&job.elements, given.elements, bytes, given.rows, given.terms, kernels::kTileRows);
  cuda::describe_matrix(&job.weights, given.weights, bytes, given.columns, given.terms, tiling.columns);
  cuda::describe_matrix(&job.result, result.data_ptr(), 2, given.rows, given.columns, kernels::kGroupRows);
  if (given.residual != nullptr) {
    cuda::describe_matrix(&job.residual, given.residual, 2, given.rows, given.columns, kernels::kGroupRows);
  }
  const std::string ending = text("Ending<", given.dtype, ",", bytes, ",", static_cast<int>(given.residual != nullptr),
                                  ",Activation(", static_cast<int>(given.activation), ")>");
  const std::string memory = text("Tiles<", tiling.columns, ",", static_cast<int>(tiling.takes_turns), ">");
  const std::int64_t blocks = std::min<std::int64_t>(count_of(given, tiling), multiprocessors);
  launch(text("extern \"C\" __global__ void __launch_bounds__(kProductThreads, 1) ",
              "run(const __grid_constant__ Product job) { multiply_tiles<",
              given.stored == DType::Int8 ? "int," : "float,", ending, ",", memory, ">(job, ",
              multiplier(given.stored, tiling.columns), "); }"),
         device, {blocks, kernels::kProductThreads, kernels::kSharedBytes, true}, {&job});
  return result;
}

}  // namespace trtcore::ops
