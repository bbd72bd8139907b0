#include <algorithm>

#include "network/layers.h"
#include "support.h"

namespace trtcore::net {
namespace {

TEST(Layers, NeverPromote) {
  Builder builder({}, {});
  const Tensor whole = builder.input(DType::Int32, {3});
  const Tensor real = builder.input(DType::Float32, {3});
  EXPECT_TRUE(fails_with<Unsupported>([&] { return whole + real; }, {"int32", "float32"}));
  EXPECT_TRUE(fails_with<Unsupported>([&] { return unary("EXP", whole); }, {"EXP", "int32"}));
}

TEST(Layers, WorkOutSymbolicShapes) {
  Builder builder({{"n", {4, 64}}}, {});
  const Size n = Size::symbol("n");
  const Tensor x = builder.input(DType::Float32, {1, 3, n, 8});
  const Tensor kernel = builder.input(DType::Float32, {5, 3, 3, 3});
  const Tensor y = convolution(x, kernel, {}, {{2, 2}, {1, 1}, {1, 1}, {1, 1}}, 1);
  EXPECT_EQ(y.shape, (Shape{1, 5, ceil_div(n, 2), 4}));
  EXPECT_EQ(concat({x, x}, 2).size(2), n * 2);
  EXPECT_THROW(x + builder.input(DType::Float32, {7}), Unsupported);
}

TEST(Builder, RefusesWhatTheInstalledTensorRTLacks) {
  Builder builder({}, {"TensorRT 10.3", {"cumulative"}, {DType::BFloat16}});
  const Tensor x = builder.input(DType::Float32, {3});
  EXPECT_TRUE(fails_with<Unsupported>([&] { return cumulative_sum(x, 0); }, {"TensorRT 10.3 has no cumulative"}));
  EXPECT_TRUE(fails_with<Unsupported>([&] { return cast(x, DType::BFloat16); }, {"TensorRT 10.3 has no bfloat16"}));
  EXPECT_TRUE(fails_with<Unsupported>([&] { return cast(x, DType::Float64); }, {"no float64"}));
}

TEST(Builder, AsksForASymbolOnlyIfNoInputShowsIt) {
  Builder builder({{"n", {1, 8}}, {"m", {1, 8}}}, {});
  builder.input(DType::Float32, {Size::symbol("n")});
  const Tensor steps = iota(builder, Size::symbol("n") + Size::symbol("m"));
  EXPECT_EQ(builder.finish({steps}).size_inputs, std::vector<std::string>{"m"});
}

TEST(Builder, DropsDeadLayersAndGivesEachOutputATensorOfItsOwn) {
  Builder builder({}, {});
  const Tensor x = builder.input(DType::Float32, {3});
  unary("EXP", x);
  const Network network = builder.finish({x, x});
  EXPECT_EQ(network.layers.size(), 2);
  EXPECT_EQ(std::ranges::count(network.layers, "identity", &Layer::kind), 2);
  EXPECT_NE(network.outputs[0], network.outputs[1]);
}

}  // namespace
}  // namespace trtcore::net
