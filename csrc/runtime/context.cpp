#include "runtime/context.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "common/errors.h"

namespace trtcore::runtime {
namespace {

constexpr std::size_t kAlignment = 256;
// A graph costs a context, which takes as long to make as many calls and is kept for good.
constexpr int kCallsBeforeReplay = 8;
constexpr std::size_t kMostReplays = 16;
constexpr std::size_t kMostCounted = 4096;

bool same_shapes(const std::vector<Buffer>& a, const std::vector<Buffer>& b) {
  return std::ranges::equal(a, b, {}, &Buffer::shape, &Buffer::shape);
}

// Unlike a destructor, `last` may throw.
template <class Work, class Last>
void then_always(const Work& work, const Last& last) {
  try {
    work();
  } catch (...) {
    last();
    throw;
  }
  last();
}

void copy_in(const Call& call, const Call& bound, Stream stream) {
  for (std::size_t index = 0; index < call.inputs.size(); ++index) {
    const Buffer& input = call.inputs[index];
    void* const own = bound.inputs[index].address;
    if (input.address != nullptr && input.address != own) cuda::copy(own, input.address, input.bytes(), stream);
  }
}

void copy_out(const Call& call, const Call& bound, Stream stream) {
  for (std::size_t index = 0; index < call.outputs.size(); ++index) {
    const Buffer& output = call.outputs[index];
    const void* const own = bound.outputs[index].address;
    if (output.address != own) cuda::copy(output.address, own, output.bytes(), stream);
  }
}

}  // namespace

void bind_checked(DriverContext& context, const Call& call, void* scratch) {
  const std::vector<Ints> shapes = context.bind(call.inputs, call.outputs, scratch);
  for (std::size_t index = 0; index < call.outputs.size(); ++index) {
    const Buffer& output = call.outputs[index];
    if (shapes.at(index) == output.shape) continue;
    throw ExecutionError("the engine gives '", output.binding->name, "' the shape ", to_shape(shapes[index]),
                         ", where the model gives ", to_shape(output.shape));
  }
}

Context::Context(Driver& driver, std::size_t profile, Use use, Allocator allocate)
    : engine_(driver),
      profile_(profile),
      use_(use),
      allocate_(std::move(allocate)),
      driver_(driver.create_context(profile, use, own_stream_.get())) {
  scratch_ = allocate_(std::max(driver_->scratch_bytes(), kAlignment));
}

const cuda::Handle& Context::finished() {
  if (std::exchange(unmarked_, false)) cuda::record(finished_, nullptr);
  return finished_;
}

void Context::drain() { cuda::synchronize(finished()); }

bool Context::is_warm_for(const Call& call) const { return bound_ && same_shapes(bound_->inputs, call.inputs); }

// The address that the engine uses for a buffer: the caller's where it may, else that of a block of its own.
void* Context::place(const Buffer& buffer, std::size_t slot) {
  const auto address = reinterpret_cast<std::uintptr_t>(buffer.address);
  if (use_ == Use::Direct && address != 0 && address % kAlignment == 0) return buffer.address;
  Block& block = blocks_[slot];
  if (!block.memory || block.bytes < buffer.bytes()) {
    drain();
    // Graphs hold on to the blocks that they were recorded with, and doubling keeps those few.
    const std::size_t bytes = std::max({buffer.bytes(), 2 * block.bytes, kAlignment});
    block = {};
    block = {allocate_(bytes), bytes};
  }
  return block.memory.get();
}

void Context::bind(const Call& call) {
  if (use_ != Use::Direct && is_warm_for(call)) return;
  const std::optional<Call> previous = std::exchange(bound_, std::nullopt);
  Call placed = call;
  blocks_.resize(call.inputs.size() + call.outputs.size());
  std::size_t slot = 0;
  for (Buffer& input : placed.inputs) input.address = place(input, slot++);
  for (Buffer& output : placed.outputs) output.address = place(output, slot++);
  if (!previous || previous->inputs != placed.inputs || previous->outputs != placed.outputs) {
    bind_checked(*driver_, placed, scratch_.get());
  }
  bound_ = std::move(placed);
}

// TensorRT blocks the host on the default stream, so it gets a private one.
void Context::enqueue_after(DriverContext& driver, Stream stream) {
  cuda::record(handover_, stream);
  cuda::wait(own_stream_.get(), handover_);
  then_always([&] { driver.enqueue(own_stream_.get()); },
              [&] {
                cuda::record(handover_, own_stream_.get());
                cuda::wait(stream, handover_);
              });
}

// Orders `work` after the context's earlier work, and its later work after this, even if `work` fails half way. That
// covers new memory too, which the allocator hands out in the order of the caller's stream.
template <class Work>
void Context::in_turn(Stream stream, const Work& work) {
  if (last_stream_ && (*last_stream_ != stream || cuda::is_per_thread(stream))) cuda::wait(stream, finished());
  last_stream_ = stream;
  then_always(work, [&] {
    unmarked_ = stream == nullptr;
    if (!unmarked_) cuda::record(finished_, stream);
  });
}

void Context::run(const Call& call, Stream stream) {
  const auto replay =
      std::ranges::find_if(replays_, [&](const Replay& each) { return same_shapes(each.bound.inputs, call.inputs); });
  if (replay != replays_.end()) {
    return in_turn(stream, [&] {
      copy_in(call, replay->bound, stream);
      cuda::launch(replay->graph, stream);
      copy_out(call, replay->bound, stream);
    });
  }
  in_turn(stream, [&] {
    bind(call);
    copy_in(call, *bound_, stream);
    if (graph_) {
      cuda::launch(*graph_, stream);
    } else {
      enqueue_after(*driver_, stream);
    }
    copy_out(call, *bound_, stream);
  });
  if (use_ == Use::Captured && !std::exchange(capture_tried_, true)) graph_ = capture(*driver_);
  if (use_ == Use::Staged) count_towards_replay(call, stream);
}

std::optional<cuda::Handle> Context::capture(DriverContext& driver) {
  if (!driver.capturable(own_stream_.get())) return std::nullopt;
  return cuda::capture(own_stream_.get(), [&] { driver.enqueue(own_stream_.get()); });
}

// TensorRT-RTX can keep graphs for changing shapes itself, but 1.6.1 then crashes when several threads call.
void Context::count_towards_replay(const Call& call, Stream stream) {
  if (replays_.size() >= kMostReplays) return;
  if (calls_by_shapes_.size() >= kMostCounted) calls_by_shapes_.clear();
  std::vector<Ints> shapes;
  shapes.reserve(call.inputs.size());
  for (const Buffer& input : call.inputs) shapes.push_back(input.shape);
  int& calls = calls_by_shapes_[shapes];
  if (calls == kCallsBeforeReplay) return;
  if (++calls < kCallsBeforeReplay) return;

  auto driver = engine_.create_context(profile_, Use::Captured, own_stream_.get());
  bind_checked(*driver, *bound_, scratch_.get());
  // It must have run once before it is recorded, and have finished before it can go.
  then_always([&] { in_turn(stream, [&] { enqueue_after(*driver, stream); }); }, [&] { drain(); });
  if (auto graph = capture(*driver)) replays_.push_back({blocks_, *bound_, std::move(driver), std::move(*graph)});
}

std::vector<Ints> Context::measure(Call call, Stream stream) {
  if (!last_stream_ && !cuda::is_capturing(stream)) in_turn(stream, [] {});
  bound_.reset();
  // The caller's tensors need not be aligned.
  for (Buffer& input : call.inputs) input.address = nullptr;
  return driver_->bind(call.inputs, call.outputs, scratch_.get());
}

void Context::warm_up(const Call& call) {
  bind(call);
  for (const Block& block : blocks_) cuda::zero(block.memory.get(), block.bytes, own_stream_.get());
  driver_->enqueue(own_stream_.get());
  cuda::record(finished_, own_stream_.get());
}

void Context::record(const Call& call, Stream stream) {
  if (!driver_->capturable(stream)) throw ExecutionError("TensorRT cannot record this engine in a CUDA graph");
  copy_in(call, *bound_, stream);
  driver_->enqueue(stream);
  copy_out(call, *bound_, stream);
}

}  // namespace trtcore::runtime
