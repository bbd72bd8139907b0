#include "graph/graph.h"

#include <algorithm>

namespace trtcore::graph {
namespace {

void collect(const Argument& argument, std::vector<int>& ids) {
  if (const auto* ref = std::get_if<ValueRef>(&argument.value)) {
    if (std::ranges::find(ids, ref->id) == ids.end()) ids.push_back(ref->id);
  } else if (const auto* list = std::get_if<Argument::List>(&argument.value)) {
    for (const Argument& item : *list) collect(item, ids);
  }
}

}  // namespace

const Argument* Node::argument(std::string_view name) const {
  for (const auto& [key, argument] : arguments) {
    if (key == name) return &argument;
  }
  return nullptr;
}

int Node::operand(std::string_view name) const {
  const Argument* found = argument(name);
  const auto* ref = found != nullptr ? std::get_if<ValueRef>(&found->value) : nullptr;
  return ref != nullptr ? ref->id : kNoValue;
}

void Node::set(std::string_view name, const Argument& replacement) {
  for (auto& [key, argument] : arguments) {
    if (key == name) argument = replacement;
  }
}

std::vector<int> Node::inputs() const {
  std::vector<int> ids;
  for (const auto& [name, argument] : arguments) collect(argument, ids);
  return ids;
}

int Graph::add(Value value) {
  values.push_back(std::move(value));
  return static_cast<int>(values.size()) - 1;
}

std::vector<int> Graph::use_counts() const {
  std::vector<int> counts(values.size());
  for (const Node& node : nodes) {
    for (const int id : node.inputs()) ++counts.at(id);
  }
  for (const int id : outputs) ++counts.at(id);
  return counts;
}

}  // namespace trtcore::graph
