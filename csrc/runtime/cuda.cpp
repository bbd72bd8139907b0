#include "runtime/cuda.h"

#include <array>
#include <map>
#include <mutex>

#include "common/errors.h"
#include "runtime/cuda_function.h"
#include "runtime/graph_edits.h"
#include "runtime/kernels.h"

namespace trtcore::runtime::cuda {
namespace {

constexpr int kNotReady = 600;
constexpr unsigned kPortableAndMapped = 3;
constexpr unsigned kDestructorWithoutSync = 1;
constexpr unsigned kMoveReference = 1;
constexpr unsigned kSpoilBlocks = 32;
constexpr unsigned kNonBlockingStream = 1;
constexpr unsigned kEventWithoutTiming = 2;
constexpr int kMultiprocessors = 16;
constexpr int kMostSharedBytes = 8;
constexpr int kLargeClustersAllowed = 14;
constexpr int kProgrammaticStart = 6;
constexpr int kMapOfBytes = 0;
constexpr int kMapOfPairs = 1;
constexpr int kSwizzleOf128 = 3;
constexpr int kFetchOf256 = 3;
constexpr int kCapabilityMajor = 75;
constexpr int kCapabilityMinor = 76;
constexpr int kThreadLocalCapture = 1;
constexpr int kRelaxedCapture = 2;
// Older drivers record no edge that lets kernels overlap.
constexpr int kFirstDriverWithEdgeData = 12030;

// CUlaunchAttribute and CUlaunchConfig.
struct LaunchAttribute {
  int kind;
  std::array<std::int64_t, 8> value;
};

struct LaunchSettings {
  std::array<unsigned, 3> grid;
  std::array<unsigned, 3> block;
  unsigned shared_bytes;
  void* stream;
  const LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Api {
  Function<unsigned> init{"cuInit"};
  Function<int*> driver_version{"cuDriverGetVersion"};
  Function<int*, int> device_get{"cuDeviceGet"};
  Function<int*, int, int> device_attribute{"cuDeviceGetAttribute"};
  Function<void**, int> primary_context{"cuDevicePrimaryCtxRetain"};
  Function<void*> context_push{"cuCtxPushCurrent_v2"};
  Function<void**> context_pop{"cuCtxPopCurrent_v2"};
  Function<void**> context_current{"cuCtxGetCurrent"};
  Function<> context_synchronize{"cuCtxSynchronize"};
  Function<void**, unsigned> stream_create{"cuStreamCreate"};
  Function<void*> stream_destroy{"cuStreamDestroy_v2"};
  Function<void*, void*, unsigned> stream_wait{"cuStreamWaitEvent"};
  Function<void*> stream_synchronize{"cuStreamSynchronize"};
  Function<void*> stream_query{"cuStreamQuery"};
  Function<std::size_t*, std::size_t*> memory_info{"cuMemGetInfo_v2"};
  Function<void**, std::size_t, unsigned> host_allocate{"cuMemHostAlloc"};
  Function<void**, void*, void (*)(void*), unsigned, unsigned> object_create{"cuUserObjectCreate"};
  Function<void*, void*, unsigned, unsigned> graph_retain{"cuGraphRetainUserObject"};
  Function<void*, int*> stream_is_capturing{"cuStreamIsCapturing"};
  Function<void*, int> begin_capture{"cuStreamBeginCapture_v2"};
  Function<void*, void**> end_capture{"cuStreamEndCapture"};
  Function<void*, int*, std::uint64_t*, void**, const Node**, std::size_t*> capture_info{"cuStreamGetCaptureInfo_v2"};
  Function<int*> exchange_capture_mode{"cuThreadExchangeStreamCaptureMode"};
  Function<void**, unsigned> event_create{"cuEventCreate"};
  Function<void*> event_destroy{"cuEventDestroy_v2"};
  Function<void*, void*> event_record{"cuEventRecord"};
  Function<void*> event_query{"cuEventQuery"};
  Function<void*> event_synchronize{"cuEventSynchronize"};
  Function<void**, void*, unsigned long long> graph_instantiate{"cuGraphInstantiateWithFlags"};
  Function<void*> graph_destroy{"cuGraphDestroy"};
  Function<void*> executable_destroy{"cuGraphExecDestroy"};
  Function<void*, int, int> function_attribute{"cuFuncSetAttribute"};
  Function<void*, void*> graph_launch{"cuGraphLaunch"};
  Function<void*, Node, const KernelCall*> change_kernel{"cuGraphExecKernelNodeSetParams"};
  Function<void**, const void*> module_load{"cuModuleLoadData"};
  Function<void**, void*, const char*> module_function{"cuModuleGetFunction"};
  Function<void*, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, void*, void**, void**>
      kernel_launch{"cuLaunchKernel"};
  Function<void*, const void*, std::size_t, void*> copy{"cuMemcpyDtoDAsync_v2"};
  Function<void*, const void*, std::size_t, void*> read{"cuMemcpyDtoHAsync_v2"};
  Function<void*, unsigned char, std::size_t, void*> fill{"cuMemsetD8Async"};
};

const Api& api() {
  static const Api functions;
  return functions;
}

int attribute_of(int device, int attribute) {
  int handle = 0;
  int value = 0;
  api().device_get(&handle, device);
  api().device_attribute(&value, attribute, handle);
  return value;
}

bool records_overlap() {
  int version = 0;
  api().driver_version(&version);
  return version >= kFirstDriverWithEdgeData;
}

LaunchSettings settings_for(const Grid& grid, Stream stream) {
  static constexpr LaunchAttribute kEarly{kProgrammaticStart, {1}};
  return {{static_cast<unsigned>(grid.blocks), 1, 1},
          {static_cast<unsigned>(grid.threads), 1, 1},
          static_cast<unsigned>(grid.shared_bytes),
          stream,
          &kEarly,
          grid.starts_early && records_overlap() ? 1U : 0U};
}

// The context that PyTorch and TensorRT use for the device. It is retained for good.
void* primary_context(int index) {
  static std::mutex mutex;
  static auto* const contexts = new std::map<int, void*>;
  const std::scoped_lock lock(mutex);
  void*& context = (*contexts)[index];
  if (context == nullptr) {
    int device = 0;
    api().init(0);
    api().device_get(&device, index);
    api().primary_context(&context, device);
  }
  return context;
}

struct Kernels {
  void* copy = nullptr;
  void* spoil = nullptr;
  void* clear = nullptr;
};

// Those of the current device. They are loaded for good.
const Kernels& kernels() {
  static std::mutex mutex;
  static auto* const by_context = new std::map<void*, Kernels>;
  void* context = nullptr;
  api().context_current(&context);
  const std::scoped_lock lock(mutex);
  Kernels& loaded = (*by_context)[context];
  if (loaded.copy == nullptr) {
    const RelaxedCapture relaxed;
    void* module = nullptr;
    api().module_load(&module, kKernels);
    api().module_function(&loaded.spoil, module, "trtcore_spoil");
    api().module_function(&loaded.clear, module, "trtcore_clear");
    api().module_function(&loaded.copy, module, "trtcore_copy");
  }
  return loaded;
}

// The arguments of the kernel that copies.
struct CopyArguments {
  explicit CopyArguments(const Copy& given)
      : copy(given), threads(copy.rows() * ((copy.row_bytes + kBytesPerCopyThread - 1) / kBytesPerCopyThread)) {}

  unsigned blocks() const { return static_cast<unsigned>((threads / kCopyThreadsPerBlock) + 1); }
  std::array<void*, 2> addresses() { return {&copy, &threads}; }

  Copy copy;
  std::size_t threads;
};
static_assert(sizeof(Copy) == 208 && offsetof(Copy, axes) == 40);

void launch_copy(const Copy& copy, Stream stream) {
  CopyArguments arguments(copy);
  api().kernel_launch(kernels().copy, arguments.blocks(), 1, 1, kCopyThreadsPerBlock, 1, 1, 0, stream,
                      arguments.addresses().data(), nullptr);
}

struct InstantiatedGraph {
  // Its nodes name those of the executable.
  Handle recorded;
  Handle executable;
};

void* executable_of(const Handle& graph) { return static_cast<InstantiatedGraph*>(graph.get())->executable.get(); }

}  // namespace

DeviceScope::DeviceScope(int index) { api().context_push(primary_context(index)); }

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the library
DeviceScope::~DeviceScope() {
  void* popped = nullptr;
  api().context_pop.unchecked(&popped);
}

RelaxedCapture::RelaxedCapture() : mode_(kRelaxedCapture) { api().exchange_capture_mode(&mode_); }

// NOLINTNEXTLINE(bugprone-exception-escape): as above
RelaxedCapture::~RelaxedCapture() { api().exchange_capture_mode.unchecked(&mode_); }

Handle create_stream() {
  void* stream = nullptr;
  api().stream_create(&stream, kNonBlockingStream);
  return {stream, api().stream_destroy.unchecked};
}

Handle create_event() {
  void* event = nullptr;
  api().event_create(&event, kEventWithoutTiming);
  return {event, api().event_destroy.unchecked};
}

void record(const Handle& event, Stream stream) { api().event_record(event.get(), stream); }

void wait(Stream stream, const Handle& event) { api().stream_wait(stream, event.get(), 0); }

bool has_passed(const Handle& event) { return api().event_query.unchecked(event.get()) != kNotReady; }

void synchronize(const Handle& event) { api().event_synchronize(event.get()); }

void finish(Stream stream) { api().stream_synchronize(stream); }

void synchronize_device() { api().context_synchronize(); }

bool is_capturing(Stream stream) {
  int status = 0;
  if (stream != nullptr) api().stream_is_capturing(stream, &status);
  return status != 0;
}

bool is_idle(Stream stream) {
  if (api().stream_query.unchecked(stream) == kNotReady) return false;
  finish(stream);  // which reports a failure
  return true;
}

std::uint64_t capture_id(Stream stream) {
  int status = 0;
  std::uint64_t id = 0;
  api().capture_info(stream, &status, &id, nullptr, nullptr, nullptr);
  return id;
}

void keep_with_capture(Stream stream, std::shared_ptr<void> token) {
  using Token = std::shared_ptr<void>;
  int status = 0;
  void* graph = nullptr;
  api().capture_info(stream, &status, nullptr, &graph, nullptr, nullptr);
  void* object = nullptr;
  api().object_create(
      &object, new Token(std::move(token)), [](void* held) { delete static_cast<Token*>(held); }, 1,
      kDestructorWithoutSync);
  api().graph_retain(graph, object, 1, kMoveReference);
}

std::size_t free_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  api().memory_info(&free, &total);
  return free;
}

void* allocate_page_locked(std::size_t bytes) {
  void* memory = nullptr;
  api().host_allocate(&memory, bytes, kPortableAndMapped);
  return memory;
}

void spoil_if_refused(const void* flag, void* note, void* destination, std::size_t bytes, Stream stream) {
  std::array<void*, 4> arguments{static_cast<void*>(&flag), static_cast<void*>(&note), static_cast<void*>(&destination),
                                 &bytes};
  api().kernel_launch(kernels().spoil, kSpoilBlocks, 1, 1, kCopyThreadsPerBlock, 1, 1, 0, stream, arguments.data(),
                      nullptr);
}

void copy(const Copy& copy, Stream stream) {
  // In a graph, a few bytes would wait longer for the copy engine than for a kernel.
  if (copy.source == nullptr || copy.axis_count > 0 || copy.row_bytes <= kBytesPerCopyThread)
    return launch_copy(copy, stream);
  api().copy(copy.destination, copy.source, copy.row_bytes, stream);
}

void read(void* destination, const void* source, std::size_t bytes, Stream stream) {
  const RelaxedCapture relaxed;
  api().read(destination, source, bytes, stream);
  finish(stream);
}

void zero(void* destination, std::size_t bytes, Stream stream) { api().fill(destination, 0, bytes, stream); }

Handle capture(Stream stream, const std::function<void()>& work) {
  kernels();  // so that they are not loaded in the capture
  void* graph = nullptr;
  api().begin_capture(stream, kThreadLocalCapture);
  try {
    work();
  } catch (...) {
    if (api().end_capture.unchecked(stream, &graph) == 0) api().graph_destroy.unchecked(graph);
    throw;
  }
  api().end_capture(stream, &graph);
  Handle recorded(graph, api().graph_destroy.unchecked);
  if (records_overlap()) replace_small_memsets(graph, kernels().clear);
  void* executable = nullptr;
  api().graph_instantiate(&executable, graph, 0);
  return {new InstantiatedGraph{std::move(recorded), {executable, api().executable_destroy.unchecked}},
          [](void* owned) {
            const Exclusive exclusive;
            delete static_cast<InstantiatedGraph*>(owned);
            return 0;
          }};
}

void capture_without_overlap(Stream stream, const std::function<void()>& work) {
  if (!records_overlap()) return work();
  int status = 0;
  void* graph = nullptr;
  api().capture_info(stream, &status, nullptr, &graph, nullptr, nullptr);
  add_without_overlap(graph, work);
}

void launch(const Handle& graph, Stream stream) { api().graph_launch(executable_of(graph), stream); }

int capability(int device) {
  return (10 * attribute_of(device, kCapabilityMajor)) + attribute_of(device, kCapabilityMinor);
}

int multiprocessors(int device) { return attribute_of(device, kMultiprocessors); }

void* load_kernel(const void* image, const char* name) {
  const RelaxedCapture relaxed;
  void* module = nullptr;
  void* kernel = nullptr;
  api().module_load(&module, image);
  api().module_function(&kernel, module, name);
  return kernel;
}

bool admit_clusters(void* kernel, const Grid& grid) {
  static const Function<int*, void*, const LaunchSettings*> most_clusters{"cuOccupancyMaxActiveClusters"};
  api().function_attribute(kernel, kLargeClustersAllowed, 1);
  const LaunchSettings settings = settings_for(grid, nullptr);
  int count = 0;
  return most_clusters.unchecked(&count, kernel, &settings) == 0 && count > 0;
}

void launch_kernel(void* kernel, const Grid& grid, void** arguments, Stream stream) {
  static const Function<const LaunchSettings*, void*, void**, void**> launch{"cuLaunchKernelEx"};
  if (grid.shared_bytes > 0) api().function_attribute(kernel, kMostSharedBytes, grid.shared_bytes);
  const LaunchSettings settings = settings_for(grid, stream);
  launch(&settings, kernel, arguments, nullptr);
}

void describe_matrix(void* map, void* address, unsigned item_bytes, std::uint64_t rows, std::uint64_t columns,
                     unsigned box_rows) {
  static const Function<void*, int, unsigned, void*, const std::uint64_t*, const std::uint64_t*, const unsigned*,
                        const unsigned*, int, int, int, int>
      encode{"cuTensorMapEncodeTiled"};
  const std::array sizes{columns, rows};
  const std::uint64_t row_bytes = columns * item_bytes;
  const std::array box{128 / item_bytes, box_rows};
  const std::array steps{1U, 1U};
  encode(map, item_bytes == 1 ? kMapOfBytes : kMapOfPairs, 2, address, sizes.data(), &row_bytes, box.data(),
         steps.data(), 0, kSwizzleOf128, kFetchOf256, 0);
}

Node capture_copy(const Copy& copy, Stream stream) {
  launch_copy(copy, stream);
  int status = 0;
  const Node* last = nullptr;
  std::size_t count = 0;
  api().capture_info(stream, &status, nullptr, nullptr, &last, &count);
  if (count != 1) throw ExecutionError("CUDA did not record a copy");
  return *last;
}

void redirect(const Handle& graph, Node node, const Copy& copy) {
  CopyArguments arguments(copy);
  auto addresses = arguments.addresses();
  const KernelCall call{kernels().copy, {arguments.blocks(), 1, 1}, {kCopyThreadsPerBlock, 1, 1}, 0, addresses.data(),
                        nullptr};
  api().change_kernel(executable_of(graph), node, &call);
}

}  // namespace trtcore::runtime::cuda
