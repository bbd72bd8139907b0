#include "placement/placement.h"

#include <algorithm>
#include <ranges>
#include <sstream>

#include "graph/patterns.h"
#include "placement/joins.h"
#include "placement/products.h"
#include "placement/ranges.h"
#include "placement/written_attention.h"

namespace trtcore::placement {
namespace {

using graph::Argument;
using graph::Graph;
using graph::Node;

// Smaller operators take about as long as starting a kernel, wherever they run.
constexpr std::int64_t kLeastWork = 1 << 17;

// Writes all that the time of an operator depends on.
void describe(std::ostream& out, const Graph& graph, const Argument& argument) {
  std::visit(
      [&]<class T>(const T& value) {
        if constexpr (std::is_same_v<T, graph::ValueRef>) {
          out << graph.values[value.id].dtype << graph.values[value.id].shape;
        } else if constexpr (std::is_same_v<T, Argument::List>) {
          for (const Argument& item : value) describe(out, graph, item);
        } else if constexpr (!std::is_same_v<T, std::monostate>) {
          out << value;
        }
        out << ' ';
      },
      argument.value);
}

// A candidate, with all that its form needs to write it.
struct Option {
  Candidate candidate;
  const Form* form;
  // The operator. If the form has taken a sum, its other term is the argument "residual".
  Node node;
  const Node* activation = nullptr;
  // The nodes that the form replaces. It is written in the place of the last.
  std::vector<const Node*> steps;
};

// Finds the candidates of a graph, with the nodes around them.
class Survey {
 public:
  explicit Survey(const Graph& graph) : graph_(graph), uses_(graph.use_counts()), producers_(graph) {
    for (const Node& node : graph.nodes) {
      for (const int id : node.inputs()) readers_[id] = &node;
    }
    // Of two products that are added, the later takes the sum.
    for (const Node& node : graph.nodes | std::views::reverse) {
      const auto written = written_attention(graph, producers_, uses_, node);
      const Node& heavy = written ? written->node : node;
      for (const Form* form : forms_for(graph, heavy)) {
        Option option{{index_of(&node), std::string(form->kind), {}, 0, {}}, form, heavy, nullptr, {}};
        if (written) option.steps = written->steps;
        option.steps.push_back(&node);
        if (complete(option)) options_.push_back(std::move(option));
      }
    }
    std::ranges::stable_sort(options_, {}, [](const Option& each) { return each.candidate.node; });
  }

  const std::vector<Option>& options() const { return options_; }

 private:
  int index_of(const Node* node) const { return static_cast<int>(node - graph_.nodes.data()); }

  const Node* only_reader(const Node& node) const {
    const auto found = readers_.find(node.outputs.front());
    return found != readers_.end() && uses_[found->first] == 1 ? found->second : nullptr;
  }

  // The steps to pass that alone read a node's result, one after another, and then the node that alone reads theirs.
  std::vector<const Node*> next_steps(const Node& node, bool (*passes)(const Node&)) const {
    std::vector<const Node*> steps{only_reader(node)};
    while (steps.back() != nullptr && passes(*steps.back())) steps.push_back(only_reader(*steps.back()));
    return steps.back() != nullptr ? steps : std::vector<const Node*>{};
  }

  void take_sum(Option& option) {
    const auto steps = next_steps(option.node, is_reshape);
    if (steps.empty() || steps.back()->op != "aten.add.Tensor" || !is_number(*steps.back(), "alpha", 1)) return;
    const Node& sum = *steps.back();
    const graph::Value& result = graph_.values[sum.outputs.front()];
    const auto is_like = [&](int id) {
      return graph_.values[id].shape == result.shape && graph_.values[id].dtype == result.dtype;
    };
    const std::vector<int> terms = sum.inputs();
    if (terms.size() != 2 || !std::ranges::all_of(terms, is_like) || !taken_sums_.insert(&sum).second) return;
    const int own = (steps.size() > 1 ? **(steps.end() - 2) : option.node).outputs.front();
    option.node.arguments.emplace_back("residual", ref(terms[terms[0] == own ? 1 : 0]));
    std::ranges::copy(steps, std::back_inserter(option.steps));
  }

  // Takes what follows the operator and fills in its candidate, unless the form is not worth trying.
  bool complete(Option& option) {
    const Form& form = *option.form;
    const Node& node = option.node;
    Candidate& found = option.candidate;
    // trtcore's kernels give neither a norm's statistics nor the place of a maximum.
    const bool needs_more =
        std::ranges::any_of(node.outputs | std::views::drop(1), [&](int id) { return uses_[id] > 0; });
    if (needs_more && (form.kind == "norm" || form.kind == "pooling")) return false;
    const std::int64_t work = volume(graph_.values[node.outputs.front()].shape).value() * form.terms(graph_, node);
    if (work < kLeastWork) return false;
    found.work = static_cast<double>(work);
    if (form.fuses) take_sum(option);
    // An activation does not mind the order of its elements.
    const auto next =
        next_steps(*option.steps.back(), [](const Node& x) { return is_reshape(x) || x.op == "aten.permute"; });
    if (!next.empty() && form.takes_activation(graph_, node, *next.back())) option.activation = next.back();
    const bool fuses_more =
        option.steps.size() > 1 || (option.activation != nullptr && option.activation->op != "aten.relu");
    if (form.fuses && !fuses_more) return false;

    std::ostringstream key;
    key << form.kind << ' ' << node.op << ' ';
    for (const auto& [name, argument] : node.arguments) describe(key, graph_, argument);
    if (option.activation != nullptr) {
      key << activation_name(option.activation);
      for (const Node* step : next) found.absorbed.push_back(index_of(step));
    }
    found.key = key.str();
    found.leaves_bias = form.leaves_bias && option.activation == nullptr && node.operand("bias") != graph::kNoValue;
    for (const Node* step : option.steps) found.absorbed.push_back(index_of(step));
    if (form.kind == "attention") add_rearrangements(node, found.absorbed);
    return true;
  }

  void add_rearrangements(const Node& node, std::vector<int>& found) const {
    for (const int id : node.inputs()) {
      for (const Node* each = producers_.of(id); each != nullptr && is_rearrangement(*each);) {
        found.push_back(index_of(each));
        each = producers_.of(each->operand("self"));
      }
    }
    for (const Node* each = only_reader(node); each != nullptr && is_rearrangement(*each); each = only_reader(*each)) {
      found.push_back(index_of(each));
    }
  }

  const Graph& graph_;
  std::vector<int> uses_;
  graph::Producers producers_;
  std::map<int, const Node*> readers_;
  std::set<const Node*> taken_sums_;
  std::vector<Option> options_;
};

void write(Rewriter& rewriter, const Option& option) {
  Node node = option.node;
  const int result = option.steps.back()->outputs.front();
  const Ints shape = rewriter.shape(node.outputs.front());
  rewriter.set_origin(node.origin);
  if (const int residual = node.operand("residual"); residual != graph::kNoValue) {
    node.set("residual", ref(rewriter.reshaped(residual, shape)));
  }
  option.form->write(rewriter, node, option.activation);
  if (result != node.outputs.front()) rewriter.define(result, node.outputs.front());
  rewriter.end_task();
}

}  // namespace

std::vector<Candidate> candidates(const Graph& graph) {
  if (!graph.ranges.empty()) return candidates_over_range(graph);
  std::vector<Candidate> found;
  const Survey survey(graph);
  std::ranges::transform(survey.options(), std::back_inserter(found), &Option::candidate);
  return found;
}

Placed place(const Graph& graph, const std::set<std::string>& keys) {
  if (!graph.ranges.empty()) return place_over_range(graph, keys);
  const Survey survey(graph);
  std::map<int, const Option*> chosen;
  for (const Option& option : survey.options()) {
    if (keys.contains(option.candidate.key)) chosen[option.candidate.node] = &option;
  }
  std::map<const Node*, const Option*> replaced;
  std::set<const Node*> applied;
  for (const Option* option : chosen | std::views::values) {
    for (const Node* step : option->steps) replaced[step] = option;
    applied.insert(option->activation);
  }
  Rewriter rewriter(graph);
  for (const Node& node : graph.nodes) {
    rewriter.set_origin(node.origin);
    if (applied.contains(&node)) {
      rewriter.define(node.outputs.front(), node.operand("self"));
    } else if (const auto found = replaced.find(&node); found == replaced.end()) {
      if (!keep_in_rows_of_pixels(rewriter, node)) keep_in_engine(rewriter, node);
    } else if (found->second->steps.back() == &node) {
      write(rewriter, *found->second);
    }
  }
  return rewriter.finish();
}

Graph trial(const Graph& graph, const Candidate& candidate) {
  if (!graph.ranges.empty()) return trial_over_range(graph, candidate);
  const Survey survey(graph);
  const Option& option =
      *std::ranges::find(survey.options(), candidate.key, [](const Option& each) { return each.candidate.key; });
  Graph alone{graph.values, {}, {}, {option.node.outputs.front()}, {}};
  std::ranges::copy_if(option.node.inputs(), std::back_inserter(alone.inputs),
                       [&](int id) { return !graph.values[id].constant; });
  Rewriter rewriter(alone);
  write(rewriter, option);
  const Placed placed = rewriter.finish();
  return std::ranges::find(placed.stages, false, &Stage::engine)->graph;
}

}  // namespace trtcore::placement
