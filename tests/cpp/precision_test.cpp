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
  EXPECT_TRUE(choose_treatments(graph, {DType::Float16, DType::Other, {}, {}, {}}).empty());
  EXPECT_EQ(rewritten(graph), (Ops{"aten._to_copy float16", "aten.mm float16", "aten.relu float16", "aten.mm float16",
                                   "aten._to_copy float32"}));
}

TEST(Precision, AValueNearOverflowKeepsItsWriterAndItsReader) {
  Graph graph = two_products();
  const auto reasons = choose_treatments(graph, {DType::Float16, DType::Other, {{2, 3e4}}, {}, {}});
  EXPECT_EQ(reasons, (std::map<int, std::string>{{0, "its result reaches 3e+04, and float16 ends at 65504"},
                                                 {1, "an input reaches 3e+04, and float16 ends at 65504"}}));
  EXPECT_EQ(rewritten(graph), (Ops{"aten.mm float32", "aten.relu float32", "aten._to_copy float16", "aten.mm float16",
                                   "aten._to_copy float32"}));
}

TEST(Precision, ASharedWeightIsQuantizedOnce) {
  Graph graph = two_products();
  choose_treatments(graph, {DType::Float32, DType::Int8, {}, {}, {}});
  EXPECT_EQ(rewritten(graph),
            (Ops{"trtcore.dequantize float32", "aten.mm float32", "aten.relu float32", "aten.mm float32"}));
}

TEST(Quantize, ScalesEachIndexOfTheAxis) {
  const Weights weights = Weights::of(DType::Float32, std::vector{127.0, -1.0, -63.6, 254.0});
  const auto [elements, scales] = quantize(weights, {2, 2}, 1, DType::Int8, DType::Float32);
  EXPECT_EQ((Ints{scales.at(0).integer(), scales.at(1).integer()}), (Ints{1, 2}));
  Ints stored;
  for (int index = 0; index < 4; ++index) stored.push_back(elements.at(index).integer());
  EXPECT_EQ(stored, (Ints{127, 0, -64, 127}));
}

}  // namespace
}  // namespace trtcore::graph
