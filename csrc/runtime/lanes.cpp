#include "runtime/lanes.h"

#include <algorithm>
#include <map>

#include "common/errors.h"

namespace trtcore::runtime {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::seconds kLongestPause{3600};
// How long a capture waits for the other callers to come back.
constexpr std::chrono::milliseconds kPatience{50};
// One call that meets no other does not mean that the other threads have gone.
constexpr std::uint64_t kCallsUntilAlone = 16;

// Whether the call itself may be sound, unlike one that was refused or interrupted.
bool may_be_the_lanes_fault(const Error& error) {
  return error.is("OutOfMemoryError") || error.is("LoadError") || error.is("Error");
}

}  // namespace

void Lanes::Tenant::pause() {
  paused_until_ = Clock::now() + pause_;
  pause_ = std::min(2 * pause_, kLongestPause);
}

bool Lanes::Tenant::may_grow() const { return lanes_ < most_ && bytes_ > 0 && Clock::now() >= paused_until_; }

Lanes::Lanes(int device) : device_(device) { seats_[0].lane = std::make_shared<Lane>(device); }

std::shared_ptr<Lanes> Lanes::named(const std::string& name, int device) {
  if (name.empty()) return std::make_shared<Lanes>(device);
  static std::mutex mutex;
  static auto* const all = new std::map<std::pair<std::string, int>, std::weak_ptr<Lanes>>;
  const std::scoped_lock lock(mutex);
  std::erase_if(*all, [](const auto& entry) { return entry.second.expired(); });
  std::weak_ptr<Lanes>& known = (*all)[{name, device}];
  std::shared_ptr<Lanes> lanes = known.lock();
  if (!lanes) known = lanes = std::make_shared<Lanes>(device);
  return lanes;
}

void Lanes::run(Tenant& tenant, Stream caller, const std::function<void(const Turn&)>& work) {
  while (true) {
    bool has_grown = false;
    const Turn turn = take(tenant, caller, has_grown);
    const auto finish = [&] {
      if (!turn.is_aside) return;
      const cuda::RelaxedCapture relaxed;
      cuda::finish(turn.stream());
    };
    try {
      then_always([&] { then_always([&] { work(turn); }, finish); }, [&] { release(turn, tenant, has_grown); });
      return;
    } catch (const Error& error) {
      if (turn.index == 0 || !may_be_the_lanes_fault(error)) throw;
      const std::scoped_lock lock(mutex_);
      tenant.lanes_ = std::min(tenant.lanes_, turn.index);
      tenant.pause();
    }
  }
}

template <class Condition>
void Lanes::park_until(std::unique_lock<std::mutex>& lock, const Condition& condition) {
  const auto may_go_on = [&] { return captures_ == 0 && condition(); };
  if (may_go_on()) return;
  parked_.push_back(std::this_thread::get_id());
  if (captures_ > 0) changed_.notify_all();
  changed_.wait(lock, may_go_on);
  std::erase(parked_, std::this_thread::get_id());
}

Turn Lanes::take(Tenant& tenant, Stream caller, bool& has_grown) {
  const std::thread::id thread = std::this_thread::get_id();
  std::unique_lock lock(mutex_);
  park_until(lock, [] { return true; });
  const std::uint64_t call = ++calls_;
  note_finished_calls();
  const bool is_aside = is_shared(caller) && (tenant.lanes_ > 1 || tenant.may_grow());
  std::optional<std::size_t> index = lane_without_wait(tenant, caller);
  has_grown = !index && grow(tenant);
  if (has_grown) {
    index = tenant.lanes_ - 1;
    park_until(lock, [&] { return !seats_.at(*index).is_held; });
  } else if (!index) {
    park_until(lock, [&] { return (index = longest_unheld(tenant)).has_value(); });
  }
  Seat& seat = seats_.at(index.value_or(0));
  seat.lane->mark_every_stream(seat.thread != thread && seat.call > 0);
  seat.is_held = seat.is_busy = true;
  seat.thread = thread;
  seat.stream = caller;
  seat.call = call;
  return {*this, seat.lane, index.value_or(0), caller, is_aside};
}

void Lanes::release(const Turn& turn, Tenant& tenant, bool has_grown) {
  std::unique_lock lock(mutex_);
  Seat& seat = seats_.at(turn.index);
  seat.is_held = false;
  seat.is_busy = !turn.is_aside;
  if (has_grown) tenant.is_growing_ = false;
  changed_.notify_all();
  park_until(lock, [] { return true; });
  recent_threads_.at(++returns_ % kRecentCalls) = std::this_thread::get_id();
}

void Lanes::note_finished_calls() {
  for (Seat& seat : seats_) {
    // A thread that calls alone takes the first lane either way, and so never asks CUDA.
    if (&seat == seats_.data() && seat.thread == std::this_thread::get_id()) continue;
    if (seat.is_busy && !seat.is_held) seat.is_busy = seat.lane->is_known_to_be_busy();
  }
}

bool Lanes::is_shared(Stream caller) {
  const auto meets = [&](const Seat& seat) {
    return seat.is_busy && seat.stream == caller && seat.thread != std::this_thread::get_id();
  };
  if (!cuda::is_per_thread(caller) && std::ranges::any_of(seats_, meets)) {
    shared_stream_ = caller;
    shared_until_ = calls_ + kCallsUntilAlone;
  }
  return caller == shared_stream_ && calls_ <= shared_until_;
}

// Unfinished work on the caller's stream delays the call in any lane, and a thread's own work keeps to one lane.
std::optional<std::size_t> Lanes::lane_without_wait(const Tenant& tenant, Stream caller) const {
  std::optional<std::size_t> first_idle;
  for (std::size_t index = 0; index < tenant.lanes_; ++index) {
    const Seat& seat = seats_.at(index);
    if (seat.is_held) continue;
    const bool is_on_this_stream = seat.stream == caller && !cuda::is_per_thread(caller);
    if (seat.is_busy && (is_on_this_stream || seat.thread == std::this_thread::get_id())) return index;
    if (!seat.is_busy && !first_idle) first_idle = index;
  }
  return first_idle;
}

std::optional<std::size_t> Lanes::longest_unheld(const Tenant& tenant) const {
  const auto seats = std::span(seats_).first(tenant.lanes_);
  const auto found = std::ranges::min_element(seats, {}, [](const Seat& x) { return std::pair(x.is_held, x.call); });
  return found->is_held ? std::nullopt : std::optional<std::size_t>(found - seats.begin());
}

// Counts a call that has to wait, and says whether the tenant has got one more lane for it.
bool Lanes::grow(Tenant& tenant) {
  if (tenant.is_growing_ || !tenant.may_grow() || ++tenant.waits_ < kWaitsBeforeLane) return false;
  tenant.waits_ = 0;
  const cuda::RelaxedCapture relaxed;
  if (cuda::free_bytes() < (2 * tenant.bytes_) + kSpareBytes) {
    tenant.pause();
    return false;
  }
  std::shared_ptr<Lane>& lane = seats_.at(tenant.lanes_).lane;
  if (!lane) lane = std::make_shared<Lane>(device_);
  ++tenant.lanes_;
  return tenant.is_growing_ = true;
}

void Lanes::hold(std::size_t index, const std::function<void(const std::shared_ptr<Lane>&)>& work) {
  Seat& seat = seats_.at(index);
  std::unique_lock lock(mutex_);
  changed_.wait(lock, [&] { return !seat.is_held; });
  seat.is_held = true;
  const std::shared_ptr<Lane> lane = seat.lane;
  lock.unlock();
  then_always([&] { work(lane); },
              [&] {
                lock.lock();
                seat.is_held = false;
                changed_.notify_all();
              });
}

// CUDA fails a wait for the whole device during a capture, and the capture with it. Callers often make one after a
// call, so this waits until the recent ones are all parked in their next.
void Lanes::undisturbed(const std::function<void()>& capture) {
  const Exclusive exclusive;
  const auto is_harmless = [&](std::thread::id thread) {
    return thread == std::thread::id() || thread == std::this_thread::get_id() ||
           std::ranges::count(parked_, thread) > 0;
  };
  const auto is_calm = [&] {
    return std::ranges::all_of(recent_threads_, is_harmless) && std::ranges::count(seats_, true, &Seat::is_held) <= 1;
  };
  std::unique_lock lock(mutex_);
  ++captures_;
  changed_.wait_for(lock, kPatience, is_calm);
  lock.unlock();
  then_always(capture, [&] {
    lock.lock();
    --captures_;
    changed_.notify_all();
  });
}

}  // namespace trtcore::runtime
