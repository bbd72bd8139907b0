#pragma once

#include <deque>
#include <optional>
#include <span>

#include "runtime/call.h"
#include "runtime/flag.h"
#include "runtime/lanes.h"
#include "runtime/staged_graph.h"

namespace trtcore::runtime {

// A graph costs a context, which takes as long to make as many calls and is kept for good.
inline constexpr int kCallsBeforeGraph = 8;
inline constexpr std::size_t kMostGraphs = 16;
// How many sets of shapes are counted towards a graph.
inline constexpr std::size_t kMostCounted = 4096;

// Throws if TensorRT would spoil the capture that is under way on the stream.
void enqueue_into_capture(DriverContext& driver, Stream stream);

class Engine;

// Device memory that recorded work reads or writes.
struct Region {
  void* address;
  std::size_t bytes;
};

// One CUDA graph of any work that calls engines. They use the work's own tensors where those are, and take their
// scratch memory from its allocator in turn. The work puts everything on the lane's own stream.
class Recording {
 public:
  using Work = std::function<void()>;

  // Recordings of one lane take turns, and so may share memory.
  explicit Recording(std::shared_ptr<Lane> lane) : lane_(std::move(lane)) {}
  // Waits for the last replay.
  ~Recording();
  Recording(const Recording&) = delete;
  Recording& operator=(const Recording&) = delete;

  // The one whose work this thread is doing, or null.
  static Recording* current();

  // Does the work once for real, in the order of the caller's stream, and waits for it.
  void rehearse(const Work& work, const Turn& turn);
  // Records the same work without running it. Its memory must stay reserved as long as this object lives.
  void capture(const std::vector<Region>& inputs, const std::function<std::vector<Region>()>& work, const Turn& turn);
  // Waits for the engines' flags, and throws InputError if one refuses a value. The rest of the work runs even then, so
  // it must be harmless.
  void replay(std::span<void* const> inputs, std::span<void* const> outputs, const Turn& turn);

  // The shapes of an engine's open outputs. A capture must not wait for the engine, and so gets those of the rehearsal.
  std::vector<Ints> measured(const std::function<std::vector<Ints>()>& measure);
  // An engine's part of the work.
  void run(Engine& engine, const Call& call, std::size_t profile, const Allocator& allocate, Stream stream);

 private:
  struct Step {
    std::shared_ptr<Engine> engine;
    std::unique_ptr<DriverContext> driver;
    // Null for an engine without checks.
    std::unique_ptr<Flag> flag;
  };

  void perform(const Work& work);

  std::shared_ptr<Lane> lane_;
  Lane::Member member_;
  std::vector<Step> steps_;
  std::size_t next_ = 0;
  std::deque<std::vector<Ints>> measured_;
  bool capturing_ = false;
  std::size_t scratch_bytes_ = kAlignment;
  // The copies to and from the work's own tensors.
  StagedGraph::Copies inputs_;
  StagedGraph::Copies outputs_;
  std::optional<StagedGraph> graph_;
};

// The recordings of the same work, one for each lane that it has run in. Any thread and any stream may use it.
class RecordedWork {
 public:
  // Rehearses and captures the work, with memory that no other lane uses. Gives how much, or nothing if it failed.
  using Record = std::function<std::optional<std::size_t>(Recording&, const Turn&)>;

  // Work that changes anything but its results must keep to one lane.
  RecordedWork(std::shared_ptr<Lanes> lanes, std::size_t most_lanes) : lanes_(std::move(lanes)), tenant_(most_lanes) {}

  int device() const { return lanes_->device(); }
  // Makes the first recording, and says whether that succeeded.
  bool record(const Record& record, Stream caller);
  // `record` is called first if the turn is in a lane that has no recording yet.
  void replay(std::span<void* const> inputs, std::span<void* const> outputs, const Record& record, Stream caller);

 private:
  bool record_in(const Turn& turn, const Record& record);

  std::shared_ptr<Lanes> lanes_;
  Lanes::Tenant tenant_;
  std::array<std::unique_ptr<Recording>, kMostLanes> by_lane_;
};

}  // namespace trtcore::runtime
