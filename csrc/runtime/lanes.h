// Lets the calls of several threads run side by side. docs/architecture.md gives the reasons for the rules.
#pragma once

#include <array>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#include "runtime/lane.h"

namespace trtcore::runtime {

inline constexpr std::size_t kMostLanes = 4;
// A lane costs a context and memory, so it is not added for calls that meet by chance.
inline constexpr int kWaitsBeforeLane = 8;
// A lane is added only if the GPU has twice its memory free, and this much more.
inline constexpr std::size_t kSpareBytes = std::size_t{256} << 20;

class Lanes;

// One call's hold on a lane.
struct Turn {
  // The stream that the call's work goes on.
  Stream stream() const { return is_aside ? lane->own_stream() : caller; }
  // Orders later work on `stream` after the caller's. Call it once the work has its memory, since the allocator hands
  // that out in the order of the caller's stream.
  void follow_caller() const {
    if (is_aside) lane->hand_over(caller, lane->own_stream());
  }

  Lanes& lanes;
  const std::shared_ptr<Lane>& lane;
  std::size_t index;
  Stream caller;
  // Whether the call runs on the lane's own stream while its thread waits, because other threads share the caller's.
  bool is_aside;
};

// The lanes of one module. There is one until threads have to wait for each other. The device must be current.
class Lanes {
 public:
  // What runs in the lanes with a context and memory of its own in each, such as one profile of an engine.
  class Tenant {
   public:
    explicit Tenant(std::size_t most_lanes = kMostLanes) : most_(most_lanes) {}
    // Says how much memory one lane takes. Until then it keeps to the first.
    void set_bytes(std::size_t bytes) { bytes_ = std::max(bytes, kAlignment); }

   private:
    friend class Lanes;
    bool may_grow() const;
    void pause();

    std::size_t most_;
    std::atomic<std::size_t> bytes_ = 0;
    std::size_t lanes_ = 1;
    int waits_ = 0;
    // Whether the memory of the newest lane has yet to be allocated.
    bool is_growing_ = false;
    std::chrono::steady_clock::time_point paused_until_;
    // For how long no lane is added after the next that cannot be.
    std::chrono::seconds pause_{30};
  };

  explicit Lanes(int device);
  // Those that all engines of this name on the device share; new ones for no name.
  static std::shared_ptr<Lanes> named(const std::string& name, int device);

  int device() const { return device_; }

  // Does the work in one of the tenant's lanes, in the order of `caller`. If it runs out of memory or CUDA fails in an
  // added lane, it is done again in an earlier one.
  void run(Tenant& tenant, Stream caller, const std::function<void(const Turn&)>& work);
  // Keeps every call out of one lane during the work. The lane is null if it has not been added.
  void hold(std::size_t index, const std::function<void(const std::shared_ptr<Lane>&)>& work);
  // Records a CUDA graph under an Exclusive, while the other callers are kept in their calls, where they cannot wait
  // for the whole device.
  void undisturbed(const std::function<void()>& capture);

 private:
  // A lane, and the last call that took it.
  struct Seat {
    std::shared_ptr<Lane> lane;
    bool is_held = false;
    // False once that call is known to have finished on the GPU.
    bool is_busy = false;
    std::thread::id thread;
    Stream stream = nullptr;
    std::uint64_t call = 0;
  };
  static constexpr std::size_t kRecentCalls = 64;

  Turn take(Tenant& tenant, Stream caller, bool& has_grown);
  void release(const Turn& turn, Tenant& tenant, bool has_grown);
  template <class Condition>
  void park_until(std::unique_lock<std::mutex>& lock, const Condition& condition);
  void note_finished_calls();
  bool is_shared(Stream caller);
  std::optional<std::size_t> lane_without_wait(const Tenant& tenant, Stream caller) const;
  std::optional<std::size_t> longest_unheld(const Tenant& tenant) const;
  bool grow(Tenant& tenant);

  int device_;
  // It guards everything below, and the tenants. Nothing waits for the GPU or for Python under it.
  std::mutex mutex_;
  std::condition_variable changed_;
  std::array<Seat, kMostLanes> seats_;
  std::uint64_t calls_ = 0;
  // The threads of the calls that returned last.
  std::uint64_t returns_ = 0;
  std::array<std::thread::id, kRecentCalls> recent_threads_;
  // A stream on which two threads have met, and the last call that still counts it as shared.
  Stream shared_stream_ = nullptr;
  std::uint64_t shared_until_ = 0;
  // The threads that cannot go on during a capture.
  std::vector<std::thread::id> parked_;
  int captures_ = 0;
};

}  // namespace trtcore::runtime
