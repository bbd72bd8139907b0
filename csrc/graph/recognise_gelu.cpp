#include <algorithm>
#include <array>
#include <cmath>
#include <numbers>

#include "graph/large_constants.h"
#include "graph/passes.h"

namespace trtcore::graph {
namespace {

// The operators below are analytic, so a formula that has GELU's values at all of these is GELU.
constexpr std::array kSamples{-3.1, -1.7, -0.9, -0.3, 0.2, 0.7, 1.3, 2.2, 4.5};
// Models write its constants with seven digits or more.
constexpr double kTolerance = 2e-7;
using Samples = std::array<double, kSamples.size()>;

double exact_gelu(double x) { return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2; }

double tanh_gelu(double x) {
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + (0.044715 * x * x * x)))) / 2;
}

// A value that is a formula of one other value, with its results for the samples.
struct Formula {
  int variable;
  Samples results;
};

class Formulas {
 public:
  explicit Formulas(const Graph& graph) : graph_(graph) {}

  // The formulas for the node's result, one for each value that it may be a formula of.
  const std::vector<Formula>& add(const Node& node) {
    std::vector<Formula>& found = formulas_[node.outputs.front()];
    const int first = node.operand("self");
    if (first == kNoValue || graph_.values[first].dtype != graph_.values[node.outputs.front()].dtype) return found;
    std::vector<int> variables{first};
    for (const Formula& each : formulas_[first]) variables.push_back(each.variable);
    variables.resize(std::min(variables.size(), kMostVariables));
    for (const int variable : variables) {
      if (const auto results = evaluate(node, variable)) found.push_back({variable, *results});
    }
    return found;
  }

 private:
  static constexpr std::size_t kMostVariables = 12;

  std::optional<Samples> operand(const Argument* argument, int variable) {
    const auto filled = [](double number) {
      Samples all{};
      all.fill(number);
      return all;
    };
    if (argument == nullptr) return filled(1);
    if (const auto* real = std::get_if<double>(&argument->value)) return filled(*real);
    if (const auto* size = std::get_if<Size>(&argument->value); size != nullptr && size->known()) {
      return filled(static_cast<double>(size->value()));
    }
    const auto* ref = std::get_if<ValueRef>(&argument->value);
    if (ref == nullptr) return std::nullopt;
    if (ref->id == variable) return kSamples;
    const std::vector<Formula>& known = formulas_[ref->id];
    const auto found = std::ranges::find(known, variable, &Formula::variable);
    return found != known.end() ? std::optional(found->results) : std::nullopt;
  }

  std::optional<Samples> evaluate(const Node& node, int variable) {
    using Function = double (*)(double, double);
    static const std::map<std::string_view, Function> functions{
        {"add", [](double a, double b) { return a + b; }},
        {"mul", [](double a, double b) { return a * b; }},
        {"div", [](double a, double b) { return a / b; }},
        {"pow", [](double a, double b) { return std::pow(a, b); }},
        {"tanh", [](double a, double /*b*/) { return std::tanh(a); }},
        {"erf", [](double a, double /*b*/) { return std::erf(a); }}};
    const auto function = functions.find(family(node));
    if (function == functions.end() || node.argument("rounding_mode") != nullptr) return std::nullopt;
    auto a = operand(node.argument("self"), variable);
    const auto b = operand(node.argument(family(node) == "pow" ? "exponent" : "other"), variable);
    const auto alpha = operand(node.argument("alpha"), variable);
    if (!a || !b || !alpha) return std::nullopt;
    for (std::size_t at = 0; at < a->size(); ++at) (*a)[at] = function->second((*a)[at], (*b)[at] * (*alpha)[at]);
    return a;
  }

  const Graph& graph_;
  std::map<int, std::vector<Formula>> formulas_;
};

bool computes(const Formula& formula, double (*function)(double)) {
  return std::ranges::equal(formula.results, kSamples,
                            [&](double result, double x) { return std::abs(result - function(x)) < kTolerance; });
}

}  // namespace

void recognise_gelu(Graph& graph) {
  Formulas formulas(graph);
  bool found = false;
  for (Node& node : graph.nodes) {
    if (node.outputs.size() != 1 || !is_float(graph.values[node.outputs.front()].dtype)) continue;
    for (const Formula& formula : formulas.add(node)) {
      const bool is_exact = computes(formula, exact_gelu);
      if (!is_exact && !computes(formula, tanh_gelu)) continue;
      found = true;
      node.op = "aten.gelu";
      node.arguments = {{"self", {ValueRef{formula.variable}}}, {"approximate", {is_exact ? "none" : "tanh"}}};
    }
  }
  if (found) drop_unused_nodes(graph);
}

}  // namespace trtcore::graph
