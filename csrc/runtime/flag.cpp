#include "runtime/flag.h"

#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>

#include "common/errors.h"
#include "runtime/lane.h"

namespace trtcore::runtime {
namespace {

constexpr std::size_t kWordsAtOnce = 256;
// A wait this long looks whether the GPU has failed, and lets other threads run.
constexpr std::chrono::microseconds kPatience{200};

// Page-locked memory is never freed, since that waits for the whole device.
struct SpareWords {
  std::mutex mutex;
  std::vector<std::int32_t*> words;
};

SpareWords& spare() {
  static auto* const instance = new SpareWords;
  return *instance;
}

std::int32_t* borrow_word() {
  const std::scoped_lock lock(spare().mutex);
  std::vector<std::int32_t*>& words = spare().words;
  if (words.empty()) {
    const cuda::RelaxedCapture relaxed;
    auto* const memory = static_cast<std::int32_t*>(cuda::allocate_page_locked(kWordsAtOnce * kAlignment));
    for (std::size_t at = 0; at < kWordsAtOnce; ++at) words.push_back(memory + (at * kAlignment / sizeof *memory));
  }
  std::int32_t* const word = words.back();
  words.pop_back();
  return word;
}

}  // namespace

void require_passed(const Signature& signature, std::int32_t flag, std::string_view preface) {
  if (flag < 0) return;
  if (flag == 0 || flag > std::ssize(signature.checks)) throw ExecutionError("the engine did not report on its checks");
  throw InputError(preface, signature.checks[flag - 1]);
}

Flag::Flag() : word_(borrow_word()) { std::atomic_ref(*word_).store(0); }

Flag::~Flag() {
  const std::scoped_lock lock(spare().mutex);
  spare().words.push_back(word_);
}

std::int32_t Flag::take() {
  const std::atomic_ref word(*word_);
  return word.load() != 0 ? word.exchange(0) : 0;
}

std::int32_t Flag::await(Stream stream) {
  using Clock = std::chrono::steady_clock;
  const std::atomic_ref word(*word_);
  for (auto next_look = Clock::now() + kPatience; word.load() == 0;) {
    if (Clock::now() < next_look) continue;
    const cuda::RelaxedCapture relaxed;
    if (cuda::is_idle(stream)) break;
    std::this_thread::yield();
    next_look = Clock::now() + kPatience;
  }
  // Later work on the stream reads a failure, so that has to stay in place until then.
  if (word.load() > 0) {
    const cuda::RelaxedCapture relaxed;
    cuda::finish(stream);
  }
  return take();
}

}  // namespace trtcore::runtime
