#pragma once

#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/quantize.h"
#include "common/size.h"
#include "common/weights.h"

namespace trtcore::graph {

// Bounds on the elements of an integer tensor, both included, where they are known.
struct ValueRange {
  std::optional<Size> low;
  std::optional<Size> high;
};

// A tensor of the captured program, with the dtype and sizes that PyTorch gives it.
struct Value {
  DType dtype = DType::Other;
  Shape shape;
  std::optional<Weights> constant;
  // Why no engine can hold this value, such as a size that depends on data. Empty for ordinary tensors.
  std::string obstacle;
  ValueRange range{};
};

inline constexpr int kNoValue = -1;

// An index into Graph::values.
struct ValueRef {
  int id;
};

// One argument of an operator. None is std::monostate, and every integer is a Size.
struct Argument {
  using List = std::vector<Argument>;
  std::variant<std::monostate, bool, Size, double, std::string, DType, ValueRef, List> value;
};

// How a layer is quantised.
struct Quantization {
  Stored stored = Stored::None;
  // Whether its input is rounded to that type too.
  bool rounds_input = false;
  // If the model rounds the input itself, that is step * (element + zero). Otherwise the step is 0.
  double step = 0;
  int zero = 0;
  // The model's own scales, if it has them: for each output channel in turn, one for each block of its weights.
  std::vector<float> scales;
  // The `smoothing_factors` of the input, if any.
  std::vector<float> smoothing;
};

// How a node computes under lower precision.
struct Treatment {
  // What its float32 operands and results become.
  DType narrow = DType::Float32;
  Quantization quantization;
};

// A node without results, with the arguments condition and message. It refuses the call unless all of the first is
// true. Only an engine can run it.
inline constexpr std::string_view kRequire = "trtcore.require";

// One call of an operator, with every argument of its schema.
struct Node {
  // Such as "aten.add.Tensor", or "aten.relu" for the default overload.
  std::string op;
  std::vector<std::pair<std::string, Argument>> arguments;
  std::vector<int> outputs;
  // The operator, module and source line, for messages.
  std::string origin;
  // Why the node stays in PyTorch whether it converts or not; usually empty.
  std::string kept_in_torch;
  // Whether its place among other such nodes matters, as for random numbers.
  bool ordered = false;
  Treatment treatment{};

  // The named argument, or null.
  const Argument* argument(std::string_view name) const;
  // The value that the named argument is, or kNoValue.
  int operand(std::string_view name) const;
  // Replaces the named argument.
  void set(std::string_view name, const Argument& replacement);
  // Every value that the arguments mention, once each.
  std::vector<int> inputs() const;
};

// A program without side effects on tensors. Nodes come after those whose outputs they read.
struct Graph {
  std::vector<Value> values;
  std::vector<Node> nodes;
  std::vector<int> inputs;
  std::vector<int> outputs;
  SymbolRanges ranges;

  int add(Value value);
  // How many nodes and graph outputs read each value.
  std::vector<int> use_counts() const;
};

}  // namespace trtcore::graph
