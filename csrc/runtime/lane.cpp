#include "runtime/lane.h"

#include <algorithm>
#include <map>
#include <utility>

namespace trtcore::runtime {

void Lane::Member::drain() {
  if (std::exchange(unmarked_, false)) cuda::record(*finished_, nullptr);
  cuda::synchronize(*finished_);
}

std::shared_ptr<Lane> Lane::named(const std::string& name, int device) {
  if (name.empty()) return std::make_shared<Lane>(device);
  static std::mutex mutex;
  static auto* const lanes = new std::map<std::pair<std::string, int>, std::weak_ptr<Lane>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(*lanes, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Lane>& known = (*lanes)[{name, device}];
  std::shared_ptr<Lane> lane = known.lock();
  if (!lane) known = lane = std::make_shared<Lane>(device);
  return lane;
}

void Lane::hand_over(Stream from, Stream to) {
  cuda::record(handover_, from);
  cuda::wait(to, handover_);
}

void Lane::enter(Stream stream) {
  if (!last_stream_ || (*last_stream_ == stream && !cuda::is_per_thread(stream))) return;
  if (*last_stream_ == nullptr) return hand_over(nullptr, stream);
  cuda::wait(stream, *last_finished_);
}

void Lane::leave(Member& member, Stream stream) {
  last_stream_ = stream;
  member.unmarked_ = stream == nullptr;
  if (member.unmarked_) return;
  last_finished_ = member.finished_;
  cuda::record(*last_finished_, stream);
}

void Lane::enqueue(DriverContext& driver, Stream stream) {
  hand_over(stream, own_stream());
  then_always([&] { driver.enqueue(own_stream()); }, [&] { hand_over(own_stream(), stream); });
}

std::shared_ptr<void> Lane::scratch(std::size_t bytes, const Allocator& allocate) {
  std::shared_ptr<void> memory = scratch_.lock();
  if (memory && bytes <= scratch_bytes_) return memory;
  const std::size_t most = std::max({bytes, scratch_bytes_, kAlignment});
  scratch_ = memory = allocate(most);
  scratch_bytes_ = most;
  return memory;
}

}  // namespace trtcore::runtime
