// Calls of several threads that run side by side, on a simulated GPU.
#include <thread>

#include "negation.h"

namespace trtcore::runtime {
namespace {

constexpr std::size_t kScratch = 10000;
constexpr int kThreads = 6;
// Far more than it takes to add every lane.
constexpr int kMostCalls = 20000;

// The most kernels that have been under way at once.
struct Overlap {
  int now = 0;
  std::atomic<int> most = 0;
};

struct WatchedNegation : Negation {
  explicit WatchedNegation(Overlap* shared) : Negation(kScratch), overlap(shared) {}
  std::unique_ptr<DriverContext> create_context(std::size_t /*profile*/, Use /*use*/, Stream /*stream*/) override {
    return std::make_unique<WatchedNegation>(overlap);
  }
  void enqueue(Stream stream) override {
    cuda::submit(stream, [seen = overlap] { seen->most = std::max(seen->most.load(), ++seen->now); });
    Negation::enqueue(stream);
    cuda::submit(stream, [seen = overlap] { --seen->now; });
  }

  Overlap* overlap;
};

using Caller = std::function<void(Job&, Stream)>;

// Whether the threads share the default stream.
class SideBySide : public testing::TestWithParam<bool> {
 protected:
  void TearDown() override { cuda::simulated_free_bytes() = cuda::kSimulatedBytes; }

  std::shared_ptr<Engine> load(const Allocator& allocate = allocate_plainly) {
    register_driver("watched",
                    [&](const Plan&, const Signature&) { return std::make_unique<WatchedNegation>(&overlap); });
    const std::string source = text("trtcore 3\ndevice cuda 0\ndriver watched\ninput int32 1 1 ", kLongest,
                                    " x\noutput int32 1 1 ", kLongest, " y");
    const auto counting = [this, allocate](std::size_t bytes) {
      if (bytes == kScratch && ++scratches > most_scratches) throw Error("OutOfMemoryError", "planted");
      return allocate(bytes);
    };
    return std::make_shared<Engine>(Plan{}, std::make_shared<Signature>(Signature::parse(source)), counting);
  }

  Caller whole() {
    return [engine = load()](Job& job, Stream stream) { job.run(*engine, stream); };
  }

  // Each thread makes 300 calls, and more until the condition holds. Kernels write each input and read each result, so
  // a call that leaves the order of its stream is wrong.
  static void contend(const Caller& caller, const std::function<bool()>& is_enough = [] { return true; }) {
    const auto work = [&](int thread) {
      const cuda::Handle own = cuda::create_stream();
      const Stream stream = GetParam() ? nullptr : own.get();
      std::list<Job> jobs;
      for (int call = 1; call <= 300 || (call <= kMostCalls && !is_enough()); ++call) {
        Job& job = jobs.emplace_back(kLongest, 0);
        cuda::submit(stream, [&job, value = (call * kThreads) + thread] { std::ranges::fill(job.input, value); });
        caller(job, stream);
        cuda::submit(stream, [&job] { EXPECT_TRUE(job.right()); });
        if (call % 3 == 0) cuda::finish(stream);
        std::this_thread::yield();
      }
      cuda::finish(stream);
    };
    std::array<std::jthread, kThreads> threads;
    for (int thread = 0; thread < kThreads; ++thread) threads.at(thread) = std::jthread(work, thread);
  }

  Overlap overlap;
  std::atomic<std::size_t> scratches = 0;
  std::size_t most_scratches = SIZE_MAX;
};

TEST_P(SideBySide, ThreadsGetLanesUpToTheBoundAndOverlap) {
  contend(whole(), [&] { return scratches == kMostLanes && overlap.most > 1; });
  EXPECT_EQ(scratches, kMostLanes);
  EXPECT_GT(overlap.most, 1);
}

TEST_P(SideBySide, ASplitModuleIsRecordedOnceInEachLane) {
  SplitModule module({load(keeping_allocator()), load(keeping_allocator())}, kLongest);
  contend(std::bind_front(&SplitModule::run, &module),
          [&] { return module.graphs() == kMostLanes && overlap.most > 1; });
  EXPECT_EQ(module.graphs(), kMostLanes);
  EXPECT_GT(overlap.most, 1);
}

TEST_P(SideBySide, WorkWithStateTakesTurns) {
  SplitModule module({load(keeping_allocator()), load(keeping_allocator())}, kLongest, 1);
  contend(std::bind_front(&SplitModule::run, &module));
  EXPECT_EQ(module.graphs(), 1);
  EXPECT_EQ(overlap.most, 1);
}

TEST_P(SideBySide, NoLaneIsAddedWithoutFreeMemory) {
  cuda::simulated_free_bytes() = kSpareBytes + kScratch;
  contend(whole());
  EXPECT_EQ(scratches, 1);
}

TEST_P(SideBySide, ALaneThatRunsOutOfMemoryFailsNoCallAndIsNotTriedAtOnceAgain) {
  most_scratches = 2;
  contend(whole(), [&] { return scratches > most_scratches; });
  EXPECT_GT(scratches, most_scratches);
  EXPECT_LE(scratches, most_scratches + kThreads);
}

TEST_P(SideBySide, ACallerThatIsLeftAloneNoLongerWaitsForItsResults) {
  const Caller caller = whole();
  contend(caller, [&] { return scratches > 1; });
  const cuda::Handle own = cuda::create_stream();
  const Stream stream = GetParam() ? nullptr : own.get();
  int unfinished = 0;
  for (int call = 1; call <= 80; ++call) {
    Job job(kLongest, call);
    caller(job, stream);
    unfinished += call > 40 && !job.right() ? 1 : 0;
    cuda::finish(stream);
  }
  EXPECT_GT(unfinished, 0);
}

TEST_P(SideBySide, OneCallerKeepsToOneLaneOnAnyNumberOfStreams) {
  const Caller caller = whole();
  const std::array streams{cuda::create_stream(), cuda::create_stream()};
  std::list<Job> jobs;
  for (int call = 0; call < 100; ++call) {
    caller(jobs.emplace_back(kLongest, call), GetParam() ? nullptr : streams.at(call % 2).get());
  }
  cuda::synchronize_device();
  EXPECT_EQ(scratches, 1);
  EXPECT_TRUE(std::ranges::all_of(jobs, &Job::right));
}

TEST(Lanes, NoOtherThreadCallsTensorRTDuringACapture) {
  std::atomic<bool> has_called = false;
  std::jthread other;
  Lanes(0).undisturbed([&] {
    other = std::jthread([&] {
      const Exclusive exclusive;
      has_called = true;
    });
    const Exclusive again;
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    EXPECT_FALSE(has_called);
  });
  other.join();
  EXPECT_TRUE(has_called);
}

TEST(Lanes, NoCallerMovesDuringACaptureHoweverLongItsLaneTookToPrepare) {
  Lanes lanes(0);
  Lanes::Tenant tenant;
  std::atomic<int> steps = 0;
  const auto call = [&](const std::stop_token& stop) {
    while (!stop.stop_requested()) lanes.run(tenant, nullptr, [&](const Turn& /*turn*/) { ++steps; });
  };
  const std::array others{std::jthread(call), std::jthread(call)};
  while (steps < 200) std::this_thread::yield();
  lanes.hold(1, [&](const auto& /*lane*/) {
    lanes.undisturbed([&] {
      const int before = steps;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
      // A thread that the system kept waiting past the capture's patience finishes its work.
      EXPECT_LE(steps, before + 1);
    });
  });
}

INSTANTIATE_TEST_SUITE_P(OnOneStreamOrMany, SideBySide, testing::Bool());

}  // namespace
}  // namespace trtcore::runtime
