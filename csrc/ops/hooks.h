// What a host language can set or call around the operators. No torch header is needed for it.
#pragma once

#include <string>

#include "runtime/driver.h"

namespace trtcore::ops {

// PyTorch's current stream on this thread.
runtime::Stream current_stream(runtime::Device device);

// Replaces the default, which prints to standard error.
void set_warning_handler(void (*handler)(const std::string& message));
void warn(const std::string& message);

// When a plan tensor is freed its engines are queued, since that can happen under any lock. The scheduler
// must see to it that `release_retired` is called soon. By default it is called at once.
void set_release_scheduler(void (*scheduler)());
void release_retired();
// Releases every engine now. Modules load theirs again when next called.
void release_all();

}  // namespace trtcore::ops
