#include "placement/placement.h"

#include <algorithm>
#include <sstream>

#include "graph/patterns.h"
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

// Finds the candidates of a graph, with the nodes around them.
class Survey {
 public:
  explicit Survey(const Graph& graph) : graph_(graph), uses_(graph.use_counts()), producers_(graph) {
    for (int index = 0; index < std::ssize(graph.nodes); ++index) {
      for (const int id : graph.nodes[index].inputs()) readers_[id] = index;
      if (auto found = written_attention(graph, producers_, uses_, graph.nodes[index]))
        written_[index] = std::move(*found);
    }
  }

  // The operator that ends in this node.
  const Node& operator_at(int index) const {
    return written_.contains(index) ? written_.at(index).node : graph_.nodes[index];
  }
  // The other nodes that it consists of.
  std::vector<const Node*> steps_before(int index) const {
    return written_.contains(index) ? written_.at(index).steps : std::vector<const Node*>{};
  }

  // The activation that the form takes from the node, with only reshapes between them; or null.
  const Node* activation(const Form& form, const Node& node) const {
    const Node* next = only_reader(node);
    while (next != nullptr && is_reshape(*next)) next = only_reader(*next);
    return next != nullptr && form.takes_activation(graph_, node, *next) ? next : nullptr;
  }

  std::optional<Candidate> candidate(int index) const {
    const Node& node = operator_at(index);
    const Form* form = form_for(graph_, node);
    if (form == nullptr) return std::nullopt;
    // trtcore's kernel does not give a norm's statistics.
    if (form->kind == "norm" && uses_[node.outputs[1]] + uses_[node.outputs[2]] > 0) return std::nullopt;
    const std::int64_t work = volume(graph_.values[node.outputs.front()].shape).value() * form->terms(graph_, node);
    if (work < kLeastWork) return std::nullopt;
    Candidate found{index, std::string(form->kind), {}, static_cast<double>(work), {}};
    std::ostringstream key;
    key << node.op << ' ';
    for (const auto& [name, argument] : node.arguments) describe(key, graph_, argument);
    if (const Node* taken = activation(*form, node)) {
      key << taken->op;
      found.absorbed.push_back(index_of(taken));
    }
    found.key = key.str();
    found.leaves_bias = form->leaves_bias && found.absorbed.empty() && node.operand("bias") != graph::kNoValue;
    for (const Node* step : steps_before(index)) found.absorbed.push_back(index_of(step));
    if (form->kind == "attention") add_rearrangements(node, found.absorbed);
    return found;
  }

 private:
  int index_of(const Node* node) const { return static_cast<int>(node - graph_.nodes.data()); }

  const Node* only_reader(const Node& node) const {
    const auto found = readers_.find(node.outputs.front());
    return found != readers_.end() && uses_[found->first] == 1 ? &graph_.nodes[found->second] : nullptr;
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
  std::map<int, int> readers_;
  std::map<int, WrittenAttention> written_;
};

}  // namespace

std::vector<Candidate> candidates(const Graph& graph) {
  if (!graph.ranges.empty()) return candidates_over_range(graph);
  std::vector<Candidate> found;
  const Survey survey(graph);
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    if (auto candidate = survey.candidate(index)) found.push_back(std::move(*candidate));
  }
  return found;
}

Placed place(const Graph& graph, const std::set<std::string>& keys) {
  if (!graph.ranges.empty()) return place_over_range(graph, keys);
  const Survey survey(graph);
  std::set<int> chosen;
  std::set<const Node*> replaced;
  for (const Candidate& candidate : candidates(graph)) {
    if (!keys.contains(candidate.key)) continue;
    chosen.insert(candidate.node);
    for (const Node* step : survey.steps_before(candidate.node)) replaced.insert(step);
  }
  Rewriter rewriter(graph);
  std::set<const Node*> applied;
  for (int index = 0; index < std::ssize(graph.nodes); ++index) {
    const Node& node = graph.nodes[index];
    rewriter.set_origin(node.origin);
    if (applied.contains(&node)) {
      rewriter.define(node.outputs.front(), node.operand("self"));
    } else if (chosen.contains(index)) {
      const Node& heavy = survey.operator_at(index);
      const Form& form = *form_for(graph, heavy);
      form.write(rewriter, heavy, *applied.insert(survey.activation(form, heavy)).first);
      rewriter.end_task();
    } else if (!replaced.contains(&node)) {
      keep_in_engine(rewriter, node);
    }
  }
  return rewriter.finish();
}

Graph trial(const Graph& graph, const Candidate& candidate) {
  if (!graph.ranges.empty()) return trial_over_range(graph, candidate);
  const Survey survey(graph);
  const Node& node = survey.operator_at(candidate.node);
  const Form& form = *form_for(graph, node);
  Graph alone{graph.values, {}, {}, {node.outputs.front()}, {}};
  std::ranges::copy_if(node.inputs(), std::back_inserter(alone.inputs),
                       [&](int id) { return !graph.values[id].constant; });
  Rewriter rewriter(alone);
  form.write(rewriter, node, survey.activation(form, node));
  rewriter.end_task();
  const Placed placed = rewriter.finish();
  return std::ranges::find(placed.stages, false, &Stage::engine)->graph;
}

}  // namespace trtcore::placement
