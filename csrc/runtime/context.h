#pragma once

#include <map>
#include <optional>

#include "runtime/cuda.h"
#include "runtime/driver.h"

namespace trtcore::runtime {

// Gives device memory that is aligned for TensorRT and lives as long as the pointer.
using Allocator = std::function<std::shared_ptr<void>(std::size_t bytes)>;

// The tensors of one call, in the caller's memory. An input with no address is one whose elements are not
// read.
struct Call {
  std::vector<Buffer> inputs;
  std::vector<Buffer> outputs;
};

// Binds the call, and throws if the engine's outputs would not have the shapes that the caller allocated.
void bind_checked(DriverContext& context, const Call& call, void* scratch);

// A driver's context on a GPU, with the memory and the CUDA graphs that go with it. Not thread-safe. Its device must
// be current, and the driver must outlive it.
class Context {
 public:
  Context(Driver& driver, std::size_t profile, Use use, Allocator allocate);

  // Runs the call in the order of the stream. Once its shapes are familiar, it never blocks the host.
  void run(const Call& call, Stream stream);
  // The shapes of the outputs for inputs of the call's shapes.
  std::vector<Ints> measure(Call call, Stream stream);
  // Makes the context ready for `record`, using zeros as inputs.
  void warm_up(const Call& call);
  // Puts the call into the capture that is under way on the stream.
  void record(const Call& call, Stream stream);
  // Whether it has run calls of these shapes last.
  bool is_warm_for(const Call& call) const;
  // Blocks until the last `run` has finished.
  void drain();

 private:
  struct Block {
    std::shared_ptr<void> memory;
    std::size_t bytes = 0;
  };

  // A CUDA graph for one set of input shapes. It would go stale if its context changed shape, so it has its own.
  struct Replay {
    std::vector<Block> blocks;
    Call bound;
    std::unique_ptr<DriverContext> driver;
    cuda::Handle graph;
  };

  const cuda::Handle& finished();
  template <class Work>
  void in_turn(Stream stream, const Work& work);
  void bind(const Call& call);
  void* place(const Buffer& buffer, std::size_t slot);
  void enqueue_after(DriverContext& driver, Stream stream);
  std::optional<cuda::Handle> capture(DriverContext& driver);
  void count_towards_replay(const Call& call, Stream stream);

  Driver& engine_;
  std::size_t profile_;
  Use use_;
  Allocator allocate_;
  cuda::Handle own_stream_ = cuda::create_stream();
  cuda::Handle handover_ = cuda::create_event();
  cuda::Handle finished_ = cuda::create_event();
  // The default stream outlives everything, so a run on it is marked only once something has to wait for it.
  bool unmarked_ = false;
  std::optional<Stream> last_stream_;
  std::shared_ptr<void> scratch_;
  std::vector<Block> blocks_;
  std::unique_ptr<DriverContext> driver_;
  // Where the engine reads and writes; nothing until the first call.
  std::optional<Call> bound_;
  std::optional<cuda::Handle> graph_;
  bool capture_tried_ = false;
  // Of a dynamic engine: the graphs of shapes that recur, and how often others have come.
  std::vector<Replay> replays_;
  std::map<std::vector<Ints>, int> calls_by_shapes_;
};

}  // namespace trtcore::runtime
