#include "runtime/exclusive.h"

#include <atomic>

namespace trtcore::runtime {
namespace {

struct Shared {
  std::recursive_mutex mutex;
  std::atomic<void (*)(Exclusive::Lock&)> waiter{[](Exclusive::Lock& lock) { lock.lock(); }};
};

// Never destroyed, since engines may outlive `main`.
Shared& shared() {
  static auto* const instance = new Shared;
  return *instance;
}

}  // namespace

Exclusive::Exclusive() : lock_(shared().mutex, std::try_to_lock) {
  if (!lock_) shared().waiter.load()(lock_);
}

void Exclusive::set_waiter(void (*waiter)(Lock&)) { shared().waiter = waiter; }

}  // namespace trtcore::runtime
