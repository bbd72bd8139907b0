#include "runtime/lane.h"

#include <algorithm>
#include <utility>

namespace trtcore::runtime {

void Lane::Member::drain() {
  if (std::exchange(unmarked_, false)) cuda::record(*finished_, nullptr);
  cuda::synchronize(*finished_);
}

bool Lane::is_known_to_be_busy() const {
  const cuda::RelaxedCapture relaxed;
  return last_finished_ && !cuda::has_passed(*last_finished_);
}

void Lane::hand_over(Stream from, Stream to) {
  cuda::record(handover_, from);
  cuda::wait(to, handover_);
}

void Lane::enter(Stream stream) {
  if (!last_stream_ || (*last_stream_ == stream && !cuda::is_per_thread(stream))) return;
  if (!last_finished_) return hand_over(nullptr, stream);
  cuda::wait(stream, *last_finished_);
}

void Lane::leave(Member& member, Stream stream) {
  last_stream_ = stream;
  member.unmarked_ = stream == nullptr && !marks_every_stream_;
  last_finished_ = member.unmarked_ ? nullptr : member.finished_;
  if (last_finished_) cuda::record(*last_finished_, stream);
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
