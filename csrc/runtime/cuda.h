// The few CUDA driver calls that the runtime makes. They are looked up on first use, so nothing links CUDA.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

#include "runtime/driver.h"
#include "runtime/exclusive.h"

namespace trtcore::runtime::cuda {

// Owns a stream, an event or a graph.
using Handle = std::unique_ptr<void, int (*)(void*)>;

// Makes a device current on this thread for a scope.
class DeviceScope {
 public:
  explicit DeviceScope(int index);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
};

// Lets this thread allocate and wait, for a scope, without breaking a capture that is under way.
class RelaxedCapture {
 public:
  RelaxedCapture();
  ~RelaxedCapture();
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  int mode_;
};

// For destructors, which may run on any thread, during its capture, or after the device has failed or CUDA has shut
// down.
template <class Work>
void tear_down(int device, const Work& work) noexcept {
  try {
    const Exclusive exclusive;
    const DeviceScope scope(device);
    const RelaxedCapture relaxed;
    work();
  } catch (...) {  // NOLINT(bugprone-empty-catch)
  }
}

// A stream that does not wait for the default stream.
Handle create_stream();
Handle create_event();
void record(const Handle& event, Stream stream);
// Makes later work on the stream wait for the event.
void wait(Stream stream, const Handle& event);
// Whether the event has passed, or the device has failed.
bool has_passed(const Handle& event);
// Blocks this thread until the event has passed.
void synchronize(const Handle& event);
// Blocks this thread until the stream is idle.
void finish(Stream stream);
// Blocks this thread until the device is idle.
void synchronize_device();
// Whether the handle is CU_STREAM_PER_THREAD, which names another stream in each thread.
inline bool is_per_thread(Stream stream) { return reinterpret_cast<std::uintptr_t>(stream) == 2; }
// Runs work that is being captured on the stream, and makes each of its kernels wait for the end of the one before.
void capture_without_overlap(Stream stream, const std::function<void()>& work);
// Whether all work on the stream has finished.
bool is_idle(Stream stream);
bool is_capturing(Stream stream);
// Tells the capture that is under way on the stream from all others.
std::uint64_t capture_id(Stream stream);
// Makes the graph of that capture hold the token, for as long as it can be launched or is running. The token's deleter
// must not call CUDA.
void keep_with_capture(Stream stream, std::shared_ptr<void> token);
// The device memory that no process has allocated.
std::size_t free_bytes();
// Host memory that every device can address. It is never freed.
void* allocate_page_locked(std::size_t bytes);
// If the int32 at `flag` is positive, copies it to `note` and sets all bits of the bytes, which makes any float NaN.
void spoil_if_refused(const void* flag, void* note, void* destination, std::size_t bytes, Stream stream);

// A copy of rows that lie apart, such as those of a corner of a tensor. The kernel in kernels.h reads this layout.
struct Copy {
  // An axis along which the rows repeat. Strides are in bytes.
  struct Axis {
    std::size_t size;
    std::size_t destination_stride;
    std::size_t source_stride;

    bool operator==(const Axis&) const = default;
  };
  static constexpr std::size_t kMostAxes = 7;

  void* destination = nullptr;
  void* source = nullptr;
  std::size_t row_bytes = 0;
  // With no source, this is written as an int32.
  std::int64_t word = 0;
  std::size_t axis_count = 0;
  // From the innermost.
  std::array<Axis, kMostAxes> axes{};

  static Copy of_word(std::int32_t* destination, std::int32_t word) {
    return {destination, nullptr, sizeof word, word};
  }
  std::size_t rows() const {
    std::size_t count = 1;
    for (std::size_t at = 0; at < axis_count; ++at) count *= axes.at(at).size;
    return count;
  }
  std::size_t bytes() const { return rows() * row_bytes; }
  bool operator==(const Copy&) const = default;
};

void copy(const Copy& copy, Stream stream);
// Copies device memory to the host once the stream's work has finished, and blocks until then.
void read(void* destination, const void* source, std::size_t bytes, Stream stream);
void zero(void* destination, std::size_t bytes, Stream stream);
// Records what `work` puts on the stream, without disturbing other threads. It needs an Exclusive.
Handle capture(Stream stream, const std::function<void()>& work);
void launch(const Handle& graph, Stream stream);

// The compute capability as one number, such as 89.
int capability(int device);
int multiprocessors(int device);
// Loads compiled code onto the current device for good, and gives one of its functions.
void* load_kernel(const void* image, const char* name);

struct Grid {
  std::int64_t blocks;
  std::int64_t threads;
  int shared_bytes = 0;
  // Whether the kernel may start before the one ahead of it has ended, and then waits for that by itself.
  bool starts_early = false;
};
// For a kernel that names the size of its clusters, allows any size, and says whether the device can run one.
bool admit_clusters(void* kernel, const Grid& grid);
void launch_kernel(void* kernel, const Grid& grid, void** arguments, Stream stream);
// Fills the CUtensorMap for a row-major matrix that moves in swizzled boxes, which are 128 bytes wide.
void describe_matrix(void* map, void* address, unsigned item_bytes, std::uint64_t rows, std::uint64_t columns,
                     unsigned box_rows);

// A step of a graph, which lives as long as the graph.
using Node = void*;
// Adds a copy to the capture that is under way. It is a kernel, since CUDA may refuse to redirect
// a copy of its own to memory that is mapped otherwise.
Node capture_copy(const Copy& copy, Stream stream);
// Puts another copy in the place of such a one, for later launches.
void redirect(const Handle& graph, Node node, const Copy& copy);

}  // namespace trtcore::runtime::cuda
