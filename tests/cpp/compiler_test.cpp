#include <algorithm>

#include "convert/convert.h"
#include "graph/partition.h"
#include "graph/passes.h"
#include "support.h"

namespace trtcore::graph {
namespace {

using Arguments = std::vector<std::pair<std::string, Argument>>;
using Ids = std::vector<int>;

Argument ref(int id) { return {ValueRef{id}}; }

Argument pair_of(std::int64_t value) { return {Argument::List(2, {Size(value)})}; }

struct Program : testing::Test {
  int input(DType dtype = DType::Float32, const Shape& shape = {4}) {
    return graph.inputs.emplace_back(graph.add({dtype, shape, {}, {}}));
  }
  int constant(double value, const Shape& shape = {1}, DType dtype = DType::Float32) {
    return graph.add({dtype, shape, Weights::of(dtype, std::vector{value}), {}});
  }
  int call(const std::string& op, Arguments arguments, DType dtype = DType::Float32, const Shape& shape = {4}) {
    graph.nodes.push_back({op, std::move(arguments), {graph.add({dtype, shape, {}, {}})}, op, {}, false});
    return graph.nodes.back().outputs[0];
  }
  int relu(int x) { return call("aten.relu", {{"self", ref(x)}}); }
  // Gives the convolution's result; the batch norm's is the graph's output.
  int convolution_and_norm(int kernel, double variance, DType dtype = DType::Float32) {
    const Shape image{1, 1, 1, 1};
    const int convolved = call("aten.convolution",
                               {{"input", ref(input(dtype, image))},
                                {"weight", ref(kernel)},
                                {"bias", {}},
                                {"stride", pair_of(1)},
                                {"padding", pair_of(0)},
                                {"dilation", pair_of(1)},
                                {"transposed", {false}},
                                {"output_padding", pair_of(0)},
                                {"groups", {Size(1)}}},
                               dtype, image);
    graph.outputs = {call("aten._native_batch_norm_legit_no_training",
                          {{"input", ref(convolved)},
                           {"weight", ref(constant(6))},
                           {"bias", ref(constant(1))},
                           {"running_mean", ref(constant(5))},
                           {"running_var", ref(constant(variance))},
                           {"momentum", {0.1}},
                           {"eps", {0.0}}},
                          dtype, image)};
    for (int unused = 0; unused < 2; ++unused) graph.nodes.back().outputs.push_back(graph.add({dtype, {0}, {}, {}}));
    return convolved;
  }
  double argument_value(const std::string& name) {
    const auto& weights = graph.values[std::get<ValueRef>(graph.nodes[0].argument(name)->value).id].constant;
    return weights ? weights->at(0).real() : 0;
  }

  Graph graph;
};

TEST_F(Program, IndependentFallbacksShareOneBreak) {
  const int x = input();
  const int first = relu(relu(x));
  const int second = relu(relu(x));
  graph.outputs = {call("aten.maximum", {{"self", ref(first)}, {"other", ref(second)}})};
  const auto segments = partition(graph, {true, false, true, false, true});
  ASSERT_EQ(segments.size(), 3);
  EXPECT_EQ(segments[0].nodes, (Ids{0, 2}));
  EXPECT_EQ(segments[1].nodes, (Ids{1, 3}));
  EXPECT_FALSE(segments[1].engine);
  EXPECT_EQ(segments[2].inputs, (Ids{first, second}));
  EXPECT_EQ(segments[2].outputs, graph.outputs);
}

TEST_F(Program, RandomNodesKeepTheirOrder) {
  const int x = input();
  graph.outputs = {relu(relu(x)), relu(x)};
  graph.nodes[1].ordered = graph.nodes[2].ordered = true;
  EXPECT_EQ(partition(graph, {true, false, false}).back().nodes, (Ids{1, 2}));
}

TEST_F(Program, EachSizeFromDataGetsAnEngineWithAllThatLiesBetweenItsNodes) {
  const int x = input();
  const auto over = [&](const char* name, int from) {
    return call("aten.relu", {{"self", ref(from)}}, DType::Float32, {Size::symbol(name)});
  };
  const int first = over("a", x);
  const int second = over("b", x);
  const int mean = relu(relu(first));
  graph.outputs = {relu(relu(over("a", mean))), over("b", second)};
  const auto segments = partition(graph, {false, false, true, true, true, true, true, true}, 8, {{"a", 0}, {"b", 1}});
  ASSERT_EQ(segments.size(), 4);
  EXPECT_EQ(segments[1].nodes, (Ids{2, 3, 4, 5}));
  EXPECT_EQ(segments[1].data_sizes, std::set<std::string>{"a"});
  EXPECT_TRUE(segments[2].engine && segments[2].data_sizes.empty());
  EXPECT_EQ(segments[3].data_sizes, std::set<std::string>{"b"});
}

TEST_F(Program, RefusalsGiveTheReason) {
  const int x = input();
  graph.outputs = {
      relu(x),
      call("aten.relu", {{"self", ref(x)}, {"twist", {2.0}}}),
      call("aten.relu", {{"self", ref(input(DType::Float64))}}, DType::Float64),
      call("mine.thing", {{"self", ref(x)}}),
  };
  EXPECT_EQ(convert::refusals(graph, {}), (std::vector<std::string>{"", "the argument 'twist' is not supported",
                                                                    "TensorRT has no float64", "it has no converter"}));
}

TEST_F(Program, OperandsArePromotedToTheResultsType) {
  const Arguments arguments{{"self", ref(input(DType::Int32))}, {"other", ref(input())}, {"alpha", {Size(1)}}};
  graph.outputs = {call("aten.add.Tensor", arguments)};
  const net::Network network = convert::to_network(convert::optimized(graph, {}), {});
  const auto sum = std::ranges::find(network.layers, "elementwise", &net::Layer::kind);
  ASSERT_NE(sum, network.layers.end());
  for (const int id : sum->inputs) EXPECT_EQ(network.tensors[id].dtype, DType::Float32);
}

TEST_F(Program, BatchNormFoldsIntoAConstantConvolution) {
  convolution_and_norm(constant(2, {1, 1, 1, 1}), 4);
  fold_batch_norms(graph);
  ASSERT_EQ(graph.nodes.size(), 1);
  EXPECT_EQ(argument_value("weight"), 6);
  EXPECT_EQ(argument_value("bias"), -14);
  EXPECT_EQ(graph.nodes[0].outputs, graph.outputs);
}

TEST_F(Program, BatchNormStaysAfterAComputedKernel) {
  convolution_and_norm(input(DType::Float32, {1, 1, 1, 1}), 4);
  EXPECT_EQ(convert::refusals(graph, {}), (std::vector<std::string>{"", ""}));
  fold_batch_norms(graph);
  EXPECT_EQ(graph.nodes.size(), 2);
}

TEST_F(Program, BatchNormStaysIfTheConvolutionIsReadElsewhere) {
  const int convolved = convolution_and_norm(constant(2, {1, 1, 1, 1}), 4);
  graph.outputs.push_back(convolved);
  fold_batch_norms(graph);
  EXPECT_EQ(graph.nodes.size(), 2);
}

TEST_F(Program, BatchNormStaysIfFoldingWouldOverflow) {
  convolution_and_norm(constant(1000, {1, 1, 1, 1}, DType::Float16), 1e-4, DType::Float16);
  fold_batch_norms(graph);
  EXPECT_EQ(graph.nodes.size(), 2);
}

}  // namespace
}  // namespace trtcore::graph
