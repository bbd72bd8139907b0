#pragma once

#include <functional>
#include <initializer_list>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "convert/checks.h"
#include "graph/graph.h"
#include "network/layers.h"

namespace trtcore::convert {

using net::Axes;
using net::Tensor;

// The type in which a network holds values of `dtype`: int32 for the 8-bit integers, which few layers take.
DType carrier(DType dtype);
// Converts as PyTorch's `to(dtype)` does, giving a tensor of `carrier(dtype)`.
Tensor convert_dtype(const Tensor& x, DType dtype);
// The type in which PyTorch does the arithmetic: float32 for the half types, otherwise the carrier.
DType math_dtype(DType dtype);

// One node as its converter sees it. Arguments go by their names in the operator's schema, and reading one
// records it: a node with an argument that is neither None nor read does not convert.
class Op {
 public:
  using Lookup = std::function<Tensor(int value)>;
  Op(const graph::Graph& graph, const graph::Node& node, const std::vector<int>& use_counts, net::Builder& builder,
     Checks& checks, Lookup lookup)
      : graph_(graph),
        node_(node),
        use_counts_(use_counts),
        builder_(builder),
        checks_(checks),
        lookup_(std::move(lookup)) {}

  net::Builder& builder() const { return builder_; }
  // Where a converter states the values that PyTorch refuses.
  Checks& checks() const { return checks_; }

  // PyTorch's dtype for a result. The framework converts what the converter returns to it.
  DType dtype(int output = 0) const;
  // PyTorch's shape for a result. The framework broadcasts what the converter returns to it.
  const Shape& shape(int output = 0) const;
  int output_count() const { return static_cast<int>(node_.outputs.size()); }
  // Whether anything reads a result. One that is not wanted may be left out or absent.
  bool wants(int output) const;

  // Whether the schema has the argument and it is not None.
  bool has(const std::string& name) const;
  // Whether the argument is a tensor rather than a number.
  bool is_tensor(const std::string& name) const;
  // PyTorch's dtype for a tensor argument.
  DType dtype_of(const std::string& name) const;
  // The dtype that torch.result_type gives these tensors and numbers.
  DType promoted(std::initializer_list<std::string> names) const;

  // A tensor argument in its own carrier type; absent if it is None.
  Tensor tensor(const std::string& name);
  // A tensor, number or size, converted to `dtype`; absent if it is None.
  Tensor operand(const std::string& name, DType dtype);
  // The elements of a constant that no tensor of a network can hold.
  const Weights& weights(const std::string& name);
  // A list of tensors, in which None is an absent tensor.
  std::vector<Tensor> tensors(const std::string& name);
  // A number that is the same in every call; nothing for a tensor or a size that varies.
  std::optional<Scalar> number(const std::string& name);
  bool flag(const std::string& name);
  Size size(const std::string& name);
  std::int64_t integer(const std::string& name) { return size(name).value(); }
  double real(const std::string& name);
  std::string string(const std::string& name);
  Shape sizes(const std::string& name);
  std::vector<double> reals(const std::string& name);
  // A list of `count` fixed integers, where one integer stands for all.
  Ints integers(const std::string& name, std::size_t count);
  // An axis of a tensor of this rank, counted from the front. A tensor of rank 0 has the axis 0.
  int axis(const std::string& name, int rank);
  // One axis or a list of them; none for None.
  Axes axes(const std::string& name, int rank);
  // Marks arguments that cannot change the result, or whose effect is in `dtype` and `shape`.
  void ignore(std::initializer_list<std::string> names);

  // Throws Unsupported if an argument was passed over.
  void require_all_read() const;

 private:
  const graph::Argument& peek(const std::string& name) const;
  const graph::Argument& read(const std::string& name);
  graph::Argument::List list(const std::string& name);

  const graph::Graph& graph_;
  const graph::Node& node_;
  const std::vector<int>& use_counts_;
  net::Builder& builder_;
  Checks& checks_;
  Lookup lookup_;
  std::set<std::string> read_;
};

// The results of a converter: one tensor, or several.
struct Results : std::vector<Tensor> {
  using std::vector<Tensor>::vector;
  Results(Tensor only) : std::vector<Tensor>{std::move(only)} {}  // NOLINT(google-explicit-constructor)
};

using Converter = std::function<Results(Op&)>;

// The converters, by operator.
class Registry {
 public:
  // Registers one converter for ATen overloads, written without "aten." and without ".default".
  void add(std::initializer_list<std::string> overloads, const Converter& converter);
  const std::map<std::string, Converter>& all() const { return converters_; }

 private:
  std::map<std::string, Converter> converters_;
};

}  // namespace trtcore::convert
