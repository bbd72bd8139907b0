#include "runtime/fork.h"

#include <pthread.h>

#include <atomic>
#include <mutex>

#include "common/errors.h"

namespace trtcore::runtime {
namespace {

std::atomic<bool>& forked() {
  static constinit std::atomic<bool> flag = false;
  return flag;
}

}  // namespace

void watch_forks() {
  static std::once_flag once;
  std::call_once(once, [] { pthread_atfork(nullptr, nullptr, [] { forked() = true; }); });
}

bool is_forked() { return forked(); }

void refuse_if_forked() {
  if (!is_forked()) return;
  throw ExecutionError("this process was forked after its parent had loaded an engine on a GPU, so it cannot run one. ",
                       "Start workers with the 'spawn' method, or load the module after forking.");
}

}  // namespace trtcore::runtime
