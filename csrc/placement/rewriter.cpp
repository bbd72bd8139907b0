#include "placement/rewriter.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/layout.h"
#include "graph/partition.h"
#include "graph/passes.h"

namespace trtcore::placement {
namespace {

bool has_channels_last(const View& view) {
  return view.axes.size() == 4 && view.axes[1].size() == 1 && view.axes[1].front().stride == 1 &&
         !(view.axes[2].empty() && view.axes[3].empty());
}

}  // namespace

Rewriter::Rewriter(graph::Graph graph) : graph_(std::move(graph)) {
  graph_.nodes.clear();
  for (const int id : graph_.inputs) ports_[id] = id;
}

View Rewriter::view(int id) const {
  if (const auto found = views_.find(id); found != views_.end()) return found->second.first;
  return View::whole(id, shape(id), images_.contains(id) ? channels_last() : row_major(value(id).shape.size()));
}

bool Rewriter::is_whole(const View& view) const {
  return view.is_dense() && volume(to_shape(view.shape())) == volume(value(view.base).shape);
}

graph::Node Rewriter::node(std::string op, Arguments arguments, int result) const {
  return {std::move(op), std::move(arguments), {result}, origin_, {}};
}

void Rewriter::keep(graph::Node node) {
  const int operand = node.operand("self");
  const auto views = operand != graph::kNoValue ? views_after(graph_, node, view(operand)) : std::vector<View>{};
  for (std::size_t at = 0; at < views.size(); ++at) views_[node.outputs[at]] = {views[at], node};
  if (!views.empty()) return;
  // TensorRT's convolutions give their channels last, and what follows them keeps that.
  const auto has_them_last = [&](int id) { return has_channels_last(view(id)); };
  if (node.op == "aten.convolution" || std::ranges::any_of(node.inputs(), has_them_last)) {
    for (const int id : node.outputs) {
      if (fits_channels_last(value(id).dtype, value(id).shape)) images_.insert(id);
    }
  }
  add_task(std::move(node));
}

void Rewriter::add_task(graph::Node node) {
  Task task{true, {}, {}, node.outputs};
  for (const int id : node.inputs()) task.reads.push_back(view(id).base);
  task.nodes.push_back(std::move(node));
  tasks_.push_back(std::move(task));
}

int Rewriter::compute(std::string op, Arguments arguments, int like, const Ints& shape) {
  const int result = add(value(like).dtype, shape);
  keep(node(std::move(op), std::move(arguments), result));
  return result;
}

int Rewriter::reshaped(int id, const Ints& shape) { return compute("aten.view", {{"self", ref(id)}}, id, shape); }

int Rewriter::permuted(int id, const Order& order) {
  return compute("aten.permute", {{"self", ref(id)}, {"dims", list(order)}}, id, placement::permuted(shape(id), order));
}

int Rewriter::as_bias(int mask, DType dtype) {
  if (const auto found = biases_.find({mask, dtype}); found != biases_.end()) return found->second;
  Ints sizes = shape(mask);
  sizes.insert(sizes.begin(), 4 - sizes.size(), 1);
  int bias = reshaped(mask, sizes);
  if (value(mask).dtype == DType::Bool) {
    const auto number = [&](double term) { return constant(Weights::of(dtype, std::vector{term}), {}); };
    const int shown = number(0);
    const int hidden = number(-std::numeric_limits<double>::infinity());
    bias = compute("aten.where.self", {{"condition", ref(bias)}, {"self", ref(shown)}, {"other", ref(hidden)}}, shown,
                   sizes);
  }
  return biases_[{mask, dtype}] = bias;
}

void Rewriter::define(int id, int source) { keep(node("aten.view", {{"self", ref(source)}}, id)); }

// The value again, in a base of its own whose axes lie in this order.
int Rewriter::copy(int id, const Order& order) {
  if (const auto found = copies_.find({id, order}); found != copies_.end()) return found->second;
  const bool is_image = order == channels_last() && fits_channels_last(value(id).dtype, value(id).shape);
  const int source = is_image ? id : permuted(id, order);
  const int base = add(value(id).dtype, shape(source));
  if (is_image) images_.insert(base);
  add_task(node("aten.clone", {{"self", ref(source)}}, base));
  return copies_[{id, order}] = is_image ? base : permuted(base, inverse(order));
}

// A product writes a stack of one matrix, and would need a copy to give any other shape.
int Rewriter::port(int base) {
  if (value(base).constant) return base;
  if (const auto found = ports_.find(base); found != ports_.end()) return found->second;
  const Ints sizes = shape(base);
  const std::int64_t count = volume(value(base).shape).value();
  if (images_.contains(base)) return ports_[base] = add(value(base).dtype, sizes);
  if (sizes.size() < 2 || count == 0 || !is_float(value(base).dtype)) return ports_[base] = base;
  const Ints stack{1, count / sizes.back(), sizes.back()};
  return ports_[base] = stack == sizes ? base : add(value(base).dtype, stack);
}

int Rewriter::call(std::string op, Arguments arguments, int like, const Ints& shape) {
  const int result = add(value(like).dtype, shape);
  call(node(std::move(op), std::move(arguments), result));
  return result;
}

void Rewriter::call(graph::Node node) { open_.nodes.push_back(std::move(node)); }

int Rewriter::read(const View& view) {
  open_.reads.push_back(view.base);
  int id = port(view.base);
  // A caller's tensor may have any strides. It may also begin anywhere in its storage, so no offset is absolute.
  if (std::ranges::count(graph_.inputs, id) > 0) id = call("aten.contiguous", {{"self", ref(id)}}, id, shape(id));
  const auto in_shape = [&](const Ints& sizes) {
    return sizes == shape(id) ? id : call("aten.view", {{"self", ref(id)}, {"size", list(sizes)}}, id, sizes);
  };
  const std::int64_t count = volume(value(id).shape).value();
  if (is_whole(view)) return in_shape(view.shape());
  if (view.offset > 0) {
    const Arguments tail{{"self", ref(in_shape({count}))}, {"dim", {Size(0)}}, {"start", {Size(view.offset)}}};
    id = call("aten.slice.Tensor", tail, id, {count - view.offset});
  }
  const Ints strides = view.strides().value_or(Ints{});
  return call("aten.as_strided", {{"self", ref(id)}, {"size", list(view.shape())}, {"stride", list(strides)}}, id,
              view.shape());
}

int Rewriter::dense_operand(int id, const Order& order) {
  const View moved = view(id).permuted(order);
  if (moved.is_dense() && moved.is_aligned()) return read(moved);
  if (const std::optional<Weights> weights = value(moved.base).constant) {
    return constant(gathered(*weights, moved), moved.shape());
  }
  return read(view(copy(id, order)).permuted(order));
}

int Rewriter::strided_operand(int id, const Order& order, const std::function<bool(const Ints&)>& acceptable) {
  const View own = view(id);
  const auto strides = own.strides();
  return read(strides && acceptable(*strides) && own.is_aligned() ? own : view(copy(id, order)));
}

void Rewriter::give(int result, int id, const Order& order) {
  const bool is_image = order == channels_last() && fits_channels_last(value(id).dtype, value(id).shape);
  const int base = is_image ? id : add(value(id).dtype, placement::permuted(shape(id), order));
  if (is_image) images_.insert(id);
  from_torch_.insert(base);
  open_.writes.push_back(base);
  const int dense = call("aten.contiguous", {{"self", ref(result)}}, result, shape(result));
  call(node("aten.view", {{"self", ref(dense)}, {"size", list(shape(port(base)))}}, port(base)));
  if (!is_image) keep(node("aten.permute", {{"self", ref(base)}, {"dims", list(inverse(order))}}, id));
}

void Rewriter::end_task() {
  if (!open_.nodes.empty()) tasks_.push_back(std::exchange(open_, {}));
}

// A value that holds one of the graph's outputs in row-major order, and shares memory with nothing else.
int Rewriter::output(int id) {
  const View own = view(id);
  const int result = add(value(id).dtype, shape(id));
  ports_[result] = result;
  if (is_whole(own) && from_torch_.erase(own.base) > 0) {
    open_ = {false, {}, {own.base}, {result}};
    call(node("aten.view", {{"self", ref(port(own.base))}, {"size", list(shape(id))}}, result));
    end_task();
  } else {
    add_task(node("aten.clone", {{"self", ref(id)}}, result));
  }
  return result;
}

// The nodes by which an engine makes a view. Transpositions that undo one another are left out.
std::vector<graph::Node> Rewriter::makers_of(int id) {
  const auto& [own, original] = views_.at(id);
  if (!is_whole(own) || original.outputs.size() != 1) return {original};
  if (!images_.contains(own.base)) return {node("aten.view", {{"self", ref(own.base)}}, id)};
  // TensorRT cancels the model's own steps after its convolutions. For an input they would be two slow copies.
  if (!from_torch_.contains(own.base) || !has_channels_last(view(own.base))) return {original};
  const int rows = add(value(id).dtype, placement::permuted(shape(own.base), channels_last()));
  return {node("aten.permute", {{"self", ref(own.base)}, {"dims", list(channels_last())}}, rows),
          node("aten.view", {{"self", ref(rows)}}, id)};
}

void Rewriter::supply(int id, graph::Graph& stage, std::set<int>& present) {
  if (value(id).constant || present.contains(id)) return;
  if (views_.contains(id)) {
    const std::vector<graph::Node> makers = makers_of(id);
    supply(makers.front().operand("self"), stage, present);
    present.insert(makers.back().outputs.begin(), makers.back().outputs.end());
    stage.nodes.insert(stage.nodes.end(), makers.begin(), makers.end());
    return;
  }
  present.insert(id);
  stage.inputs.push_back(port(id));
  if (port(id) == id) return;
  const std::string_view op = images_.contains(id) ? graph::kFromChannelsLast : "aten.view";
  stage.nodes.push_back(node(std::string(op), {{"self", ref(port(id))}}, id));
}

graph::Graph Rewriter::engine_stage(const std::vector<int>& tasks, const std::set<int>& crossing) {
  graph::Graph stage;
  std::set<int> present;
  for (const int at : tasks) {
    const graph::Node& work = tasks_[at].nodes.front();
    origin_ = work.origin;
    for (const int id : work.inputs()) supply(id, stage, present);
    stage.nodes.push_back(work);
    for (const int id : work.outputs) {
      present.insert(id);
      if (!crossing.contains(id)) continue;
      stage.outputs.push_back(port(id));
      const std::string_view op = images_.contains(id) ? graph::kToChannelsLast : "aten.view";
      if (port(id) != id) stage.nodes.push_back(node(std::string(op), {{"self", ref(id)}}, port(id)));
    }
  }
  return stage;
}

Placed Rewriter::finish() {
  Placed placed;
  for (const int id : graph_.outputs) placed.outputs.push_back(output(id));
  graph::Graph outline{graph_.values, {}, graph_.inputs, placed.outputs, {}};
  std::vector<bool> in_engine;
  for (const Task& task : tasks_) {
    const std::string op = task.nodes.front().op;
    outline.nodes.push_back({op, {{"reads", refs(task.reads)}}, task.writes, {}, {}});
    in_engine.push_back(task.engine);
  }
  for (const graph::Segment& segment : graph::partition(outline, in_engine)) {
    Stage& stage = placed.stages.emplace_back(Stage{segment.engine, {}});
    if (segment.engine) {
      stage.graph = engine_stage(segment.nodes, {segment.outputs.begin(), segment.outputs.end()});
      continue;
    }
    for (const int at : segment.nodes) std::ranges::copy(tasks_[at].nodes, std::back_inserter(stage.graph.nodes));
    for (const int id : segment.inputs) stage.graph.inputs.push_back(port(id));
    for (const int id : segment.outputs) stage.graph.outputs.push_back(port(id));
  }
  for (Stage& stage : placed.stages) stage.graph.values = graph_.values;
  return placed;
}

}  // namespace trtcore::placement
