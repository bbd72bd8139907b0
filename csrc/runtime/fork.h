// CUDA does not survive a fork, and neither does a lock that another thread held at that moment.
#pragma once

namespace trtcore::runtime {

// From now on, children of this process count as forked.
void watch_forks();
bool is_forked();
// Throws ExecutionError in a forked child. It takes no lock.
void refuse_if_forked();

}  // namespace trtcore::runtime
