// Reads and writes the arguments of nodes in a graph of fixed shapes.
#pragma once

#include "graph/graph.h"

namespace trtcore::placement {

using Arguments = std::vector<std::pair<std::string, graph::Argument>>;

// None is 0.
inline std::int64_t integer(const graph::Node& node, std::string_view name) {
  const auto* size = std::get_if<Size>(&node.argument(name)->value);
  return size != nullptr ? size->value() : 0;
}

// With `count`, a list of one integer stands for that many.
inline Ints integers(const graph::Node& node, std::string_view name, std::size_t count = 0) {
  const auto* list = std::get_if<graph::Argument::List>(&node.argument(name)->value);
  Ints found;
  for (const graph::Argument& item : list != nullptr ? *list : graph::Argument::List{*node.argument(name)}) {
    found.push_back(std::get<Size>(item.value).value());
  }
  return found.size() == 1 && count > 1 ? Ints(count, found.front()) : found;
}

inline bool flag(const graph::Node& node, std::string_view name) { return std::get<bool>(node.argument(name)->value); }

// Whether the argument is this number, written as an integer or not.
inline bool is_number(const graph::Node& node, std::string_view name, std::int64_t expected) {
  const auto& value = node.argument(name)->value;
  if (const auto* real = std::get_if<double>(&value)) return *real == static_cast<double>(expected);
  return std::holds_alternative<Size>(value) && std::get<Size>(value) == expected;
}

inline std::vector<int> operands(const graph::Node& node, std::string_view name) {
  std::vector<int> ids;
  for (const graph::Argument& item : std::get<graph::Argument::List>(node.argument(name)->value)) {
    ids.push_back(std::get<graph::ValueRef>(item.value).id);
  }
  return ids;
}

// kNoValue is None.
inline graph::Argument ref(int id) {
  return id == graph::kNoValue ? graph::Argument{} : graph::Argument{graph::ValueRef{id}};
}

inline graph::Argument refs(const std::vector<int>& ids) {
  graph::Argument::List items;
  for (const int id : ids) items.push_back(ref(id));
  return {items};
}

template <class Integers = Ints>
graph::Argument list(const Integers& values) {
  graph::Argument::List items;
  for (const auto value : values) items.push_back({Size(value)});
  return {items};
}

}  // namespace trtcore::placement
