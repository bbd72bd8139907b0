// TensorRT-RTX 1.6.1 can crash if one thread calls it while another calls it too, even for another engine, or records a
// CUDA graph. So a process does those things one at a time.
#pragma once

#include <mutex>

namespace trtcore::runtime {

// Holds the process's lock for a scope. A thread may hold it several times. It is the last lock to take: whoever has it
// must not wait for a lane or an engine, whose holders may be waiting for this.
class Exclusive {
 public:
  using Lock = std::unique_lock<std::recursive_mutex>;

  Exclusive();
  // Replaces the way of waiting for the lock. An interpreter must let go of its own meanwhile, which the holder may
  // need.
  static void set_waiter(void (*waiter)(Lock&));

 private:
  Lock lock_;
};

}  // namespace trtcore::runtime
