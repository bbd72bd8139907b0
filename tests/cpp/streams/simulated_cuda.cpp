#include "simulated_cuda.h"

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <random>
#include <thread>

#include "runtime/lane.h"

namespace trtcore::runtime::cuda {
namespace {

// An event is the place in a stream that it was recorded at.
struct Place {
  Stream stream = nullptr;
  std::size_t count = 0;
};

struct Step {
  Place after;
  std::function<void()> kernel;
  Copy copy{};
};
struct Graph {
  std::deque<Step> steps;
  std::uint64_t id = 0;
  std::vector<std::shared_ptr<void>> tokens;
};

void carry_out(const Copy& copy) {
  for (std::size_t row = 0; row < copy.rows() && copy.row_bytes > 0; ++row) {
    auto* destination = static_cast<std::byte*>(copy.destination);
    const auto* source = static_cast<const std::byte*>(copy.source != nullptr ? copy.source : &copy.word);
    std::size_t rest = row;
    for (const Copy::Axis& axis : std::span(copy.axes).first(copy.axis_count)) {
      destination += rest % axis.size * axis.destination_stride;
      source += rest % axis.size * axis.source_stride;
      rest /= axis.size;
    }
    std::memcpy(destination, source, copy.row_bytes);
  }
}

struct Queue {
  std::deque<Step> waiting;
  std::size_t done = 0;
  Graph* recording = nullptr;
};

class Gpu {
 public:
  Stream new_stream() {
    const std::scoped_lock lock(mutex_);
    return &names_.emplace_back();
  }

  void submit(Stream stream, Step step) {
    const std::scoped_lock lock(mutex_);
    Queue& queue = queues_[stream];
    if (queue.recording != nullptr) return queue.recording->steps.push_back(std::move(step));
    queue.waiting.push_back(std::move(step));
    if (random_() % 2 == 0) advance();
  }

  Place end_of(Stream stream) {
    const std::scoped_lock lock(mutex_);
    return {stream, queues_[stream].done + queues_[stream].waiting.size()};
  }

  // Time passes while the host looks.
  bool has_passed(Place place) {
    const std::scoped_lock lock(mutex_);
    if (passed(place)) return true;
    advance();
    return false;
  }

  // Other threads go on while this one waits.
  void run_to(Place place) {
    while (!has_passed(place)) std::this_thread::yield();
  }

  void run_all() {
    const std::scoped_lock lock(mutex_);
    while (advance()) continue;
  }

  void record_into(Stream stream, Graph* graph) {
    const std::scoped_lock lock(mutex_);
    queues_[stream].recording = graph;
    if (graph != nullptr) graph->id = ++captures_;
  }

  Step& add_to_recording(Stream stream, Step step) {
    const std::scoped_lock lock(mutex_);
    return queues_[stream].recording->steps.emplace_back(std::move(step));
  }

  Graph* recording(Stream stream) {
    const std::scoped_lock lock(mutex_);
    return queues_[stream].recording;
  }

 private:
  bool passed(Place place) { return queues_[place.stream].done >= place.count; }

  bool advance() {
    std::vector<Queue*> ready;
    for (auto& [stream, queue] : queues_) {
      if (!queue.waiting.empty() && passed(queue.waiting.front().after)) ready.push_back(&queue);
    }
    if (ready.empty()) return false;
    Queue& queue = *ready[random_() % ready.size()];
    const Step& step = queue.waiting.front();
    if (step.kernel) step.kernel();
    carry_out(step.copy);
    queue.waiting.pop_front();
    ++queue.done;
    return true;
  }

  std::mutex mutex_;
  std::map<Stream, Queue> queues_;
  std::deque<char> names_;
  std::uint64_t captures_ = 0;
  std::minstd_rand random_{std::random_device()()};
};

Gpu& gpu() {
  static Gpu instance;
  return instance;
}

template <class T>
Handle create() {
  return {new T, [](void* object) {
            delete static_cast<T*>(object);
            return 0;
          }};
}

Place& place_of(const Handle& event) { return *static_cast<Place*>(event.get()); }

}  // namespace

void submit(Stream stream, std::function<void()> kernel) { gpu().submit(stream, {{}, std::move(kernel)}); }
void finish(Stream stream) { gpu().run_to(gpu().end_of(stream)); }

DeviceScope::DeviceScope(int /*index*/) {}
DeviceScope::~DeviceScope() {}
RelaxedCapture::RelaxedCapture() : mode_(0) {}
RelaxedCapture::~RelaxedCapture() {}

Handle create_stream() {
  return {gpu().new_stream(), [](void* /*stream*/) { return 0; }};
}
Handle create_event() { return create<Place>(); }
void record(const Handle& event, Stream stream) { place_of(event) = gpu().end_of(stream); }
void wait(Stream stream, const Handle& event) { gpu().submit(stream, {place_of(event), nullptr}); }
bool has_passed(const Handle& event) { return gpu().has_passed(place_of(event)); }
void synchronize(const Handle& event) { gpu().run_to(place_of(event)); }
void synchronize_device() { gpu().run_all(); }
bool is_capturing(Stream stream) { return gpu().recording(stream) != nullptr; }
bool is_idle(Stream stream) { return gpu().has_passed(gpu().end_of(stream)); }
std::uint64_t capture_id(Stream stream) { return gpu().recording(stream)->id; }

void keep_with_capture(Stream stream, std::shared_ptr<void> token) {
  gpu().recording(stream)->tokens.push_back(std::move(token));
}

std::atomic<std::size_t>& simulated_free_bytes() {
  static std::atomic<std::size_t> bytes = kSimulatedBytes;
  return bytes;
}

std::size_t free_bytes() { return simulated_free_bytes(); }

void* allocate_page_locked(std::size_t bytes) { return std::aligned_alloc(kAlignment, bytes); }

void spoil_if_refused(const void* flag, void* note, void* destination, std::size_t bytes, Stream stream) {
  submit(stream, [=] {
    const std::int32_t value = *static_cast<const std::int32_t*>(flag);
    if (value <= 0) return;
    std::atomic_ref(*static_cast<std::int32_t*>(note)).store(value);
    std::fill_n(static_cast<std::uint8_t*>(destination), bytes, 0xFF);
  });
}

void copy(const Copy& copy, Stream stream) { gpu().submit(stream, {{}, nullptr, copy}); }

void read(void* destination, const void* source, std::size_t bytes, Stream stream) {
  submit(stream, [=] { std::memcpy(destination, source, bytes); });
  finish(stream);
}

void zero(void* destination, std::size_t bytes, Stream stream) {
  submit(stream, [=] { std::memset(destination, 0, bytes); });
}

bool& forbids_overlap() {
  thread_local bool forbids = false;
  return forbids;
}

void capture_without_overlap(Stream /*stream*/, const std::function<void()>& work) {
  forbids_overlap() = true;
  then_always(work, [] { forbids_overlap() = false; });
}

Handle capture(Stream stream, const std::function<void()>& work) {
  Handle graph = create<Graph>();
  gpu().record_into(stream, static_cast<Graph*>(graph.get()));
  then_always(work, [&] { gpu().record_into(stream, nullptr); });
  return graph;
}

void launch(const Handle& graph, Stream stream) {
  for (const Step& step : static_cast<Graph*>(graph.get())->steps) gpu().submit(stream, step);
}

Node capture_copy(const Copy& copy, Stream stream) { return &gpu().add_to_recording(stream, {{}, nullptr, copy}); }
void redirect(const Handle& /*graph*/, Node node, const Copy& copy) { static_cast<Step*>(node)->copy = copy; }

}  // namespace trtcore::runtime::cuda
