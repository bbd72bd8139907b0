#include "graph/precision.h"

#include "common/quantize.h"
#include "support.h"

namespace trtcore::graph {
namespace {

using Ops = std::vector<std::string>;

// input -> mm -> relu -> mm, with the values 0 to 4, of which 1 is the weight.
Graph two_products() {
  Graph graph;
  const Shape square{64, 64};
  const auto tensor = [&] { return graph.add({DType::Float32, square, {}, {}}); };
  graph.inputs = {tensor()};
  const int weight = graph.add({DType::Float32, square, Weights::of(DType::Float32, std::vector(4096, 0.5)), {}});
  int last = graph.inputs[0];
  for (const std::string op : {"aten.mm", "aten.relu", "aten.mm"}) {
    Node node{op, {{"self", {ValueRef{last}}}}, {tensor()}, op, {}, false};
    if (op == "aten.mm") node.arguments.emplace_back("mat2", Argument{ValueRef{weight}});
    last = node.outputs[0];
    graph.nodes.push_back(node);
  }
  graph.outputs = {last};
  return graph;
}

Ops rewritten(Graph graph) {
  apply_treatments(graph);
  Ops ops;
  for (const Node& node : graph.nodes)
    ops.push_back(node.op + " " + std::string(name(graph.values[node.outputs[0]].dtype)));
  return ops;
}

TEST(Precision, CastsOnlyAtTheEnds) {
  Graph graph = two_products();
  EXPECT_TRUE(choose_treatments(graph, {DType::Float16, Format::None, {}, {}, {}}).empty());
  EXPECT_EQ(rewritten(graph), (Ops{"aten._to_copy float16", "aten.mm float16", "aten.relu float16", "aten.mm float16",
                                   "aten._to_copy float32"}));
}

TEST(Precision, AValueNearOverflowKeepsItsWriterAndItsReader) {
  Graph graph = two_products();
  const auto reasons = choose_treatments(graph, {DType::Float16, Format::None, {{2, 3e4}}, {}, {}});
  EXPECT_EQ(reasons, (std::map<int, std::string>{{0, "its result reaches 3e+04, and float16 ends at 65504"},
                                                 {1, "an input reaches 3e+04, and float16 ends at 65504"}}));
  EXPECT_EQ(rewritten(graph), (Ops{"aten.mm float32", "aten.relu float32", "aten._to_copy float16", "aten.mm float16",
                                   "aten._to_copy float32"}));
}

TEST(Precision, ASharedWeightIsQuantizedOnce) {
  Graph graph = two_products();
  choose_treatments(graph, {DType::Float32, Format::Int8Weights, {}, {}, {}});
  apply_treatments(graph);
  EXPECT_EQ(graph.nodes[0].op, kLinearOfQuantizedWeights);
  EXPECT_EQ(graph.nodes[0].operand("weight"), graph.nodes[2].operand("weight"));
}

Ints integers_in(const Weights& weights) {
  Ints found;
  for (int index = 0; index < weights.count(); ++index) found.push_back(weights.at(index).integer());
  return found;
}

TEST(Quantize, ScalesEachIndexOfTheAxis) {
  const std::vector rows = rows_of(Weights::of(DType::Float32, std::vector{127.0, -1.0, -63.6, 254.0}), {2, 2}, 1);
  const std::vector scales = choose_scales(rows, 2, Stored::Int8, DType::Float32);
  EXPECT_EQ(scales, (std::vector<float>{1, 2}));
  EXPECT_EQ(integers_in(quantize(rows, scales, Stored::Int8)), (Ints{127, -64, 0, 127}));
}

TEST(Quantize, PacksTheFirstInt4IntoTheLowHalf) {
  EXPECT_EQ(integers_in(quantize({1, -2, -9, 9}, std::vector{1.0F}, Stored::Int4)), (Ints{0xe1, 0x78}));
}

TEST(Quantize, SmoothingMakesNoFeatureLarger) {
  EXPECT_EQ(smoothing_factors(std::vector<float>{0, 0, 0, 8}), (std::vector<float>{1, 1, 1, 2}));
}

}  // namespace
}  // namespace trtcore::graph
