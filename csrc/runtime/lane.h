#pragma once

#include <optional>

#include "runtime/cuda.h"

namespace trtcore::runtime {

// Gives device memory that is aligned for TensorRT and lives as long as the pointer. Other work may get it in the order
// of the caller's stream.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes)>;
inline constexpr std::size_t kAlignment = 256;

// Device memory, with its size.
struct Block {
  std::shared_ptr<void> memory;
  std::size_t bytes = 0;
};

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

// Where work takes turns, on the host and on the GPU, so that it can share memory. The device must be current, and
// one thread uses it at a time.
class Lane {
 public:
  // One of those that take turns.
  class Member {
   public:
    // Blocks until its work has finished. It takes no lock, so that destructors may call it anywhere.
    void drain();

   private:
    friend class Lane;
    std::shared_ptr<cuda::Handle> finished_ = std::make_shared<cuda::Handle>(cuda::create_event());
    // The default stream outlives everything, so work on it is marked only once something has to wait for it.
    bool unmarked_ = false;
  };

  explicit Lane(int device) : device_(device) {}

  int device() const { return device_; }
  // A stream that nothing else uses.
  Stream own_stream() const { return own_stream_.get(); }
  // Whether the last work was marked with an event, and has not finished.
  bool is_known_to_be_busy() const;
  // Has later work marked at once on the default stream too.
  void mark_every_stream(bool wanted) { marks_every_stream_ = wanted; }

  // Orders `work` after the lane's earlier work, and its later work after this, even if `work` fails half way.
  template <class Work>
  void in_turn(Member& member, Stream stream, const Work& work) {
    enter(stream);
    then_always(work, [&] { leave(member, stream); });
  }

  // Makes later work on one stream wait for the work so far on another.
  void hand_over(Stream from, Stream to);
  // Enqueues in the order of `stream`, but on the lane's own, since TensorRT blocks the host on the default one.
  void enqueue(DriverContext& driver, Stream stream);
  // The lane's scratch memory, which is replaced if it is smaller. It lives only as long as its users keep it.
  std::shared_ptr<void> scratch(std::size_t bytes, const Allocator& allocate);

 private:
  void enter(Stream stream);
  void leave(Member& member, Stream stream);

  int device_;
  cuda::Handle own_stream_ = cuda::create_stream();
  cuda::Handle handover_ = cuda::create_event();
  std::optional<Stream> last_stream_;
  // Null if the last work was not marked.
  std::shared_ptr<cuda::Handle> last_finished_;
  bool marks_every_stream_ = false;
  std::weak_ptr<void> scratch_;
  std::size_t scratch_bytes_ = 0;
};

}  // namespace trtcore::runtime
