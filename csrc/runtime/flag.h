// How an engine tells the host that it met a value which PyTorch refuses.
#pragma once

#include <cstdint>

#include "runtime/driver.h"

namespace trtcore::runtime {

// An engine's flag is the number of the first check that failed, counted from 1, or negative if none did.
// Throws InputError in the first case.
void require_passed(const Signature& signature, std::int32_t flag, std::string_view preface = "");

// A word of page-locked host memory that the GPU writes. No write may be under way when it goes.
class Flag {
 public:
  Flag();
  ~Flag();
  Flag(const Flag&) = delete;
  Flag& operator=(const Flag&) = delete;

  void* address() const { return word_; }
  // Gives what was written last, or 0, and leaves 0.
  std::int32_t take();
  // Blocks until the work on the stream has written the word, which is often long before that work ends, and takes it.
  std::int32_t await(Stream stream);

 private:
  std::int32_t* word_;
};

}  // namespace trtcore::runtime
