// What every driver must do. make_plans.py builds the engines, which give (x * [1, 2, 3] + y, x.sum(1)).
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <cstring>
#include <fstream>
#include <iterator>
#include <numeric>
#include <optional>
#include <thread>

#include "common/errors.h"
#include "runtime/engine.h"

namespace trtcore::runtime {
namespace {

using Floats = std::vector<float>;

constexpr int kSkipped = 77;
constexpr std::int64_t kColumns = 3;

// What `run_driver_cases` was given.
struct Setting {
  std::string driver;
  std::string plans;
};

Setting& setting() {
  static Setting instance;
  return instance;
}

bool on_gpu() { return setting().driver != kReferenceDriver; }

template <class... Arguments>
bool call_cuda(const char* name, Arguments... arguments) {
  static void* const library = dlopen("libcuda.so.1", RTLD_NOW);
  return library != nullptr && reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...) == 0;
}

std::shared_ptr<void> allocate(std::size_t bytes) {
  if (!on_gpu()) return {std::malloc(bytes), std::free};
  const cuda::DeviceScope scope(0);
  void* address = nullptr;
  EXPECT_TRUE(call_cuda("cuMemAlloc_v2", &address, bytes));
  return {address, [](void* owned) {
            const cuda::DeviceScope freeing(0);
            call_cuda("cuMemFree_v2", owned);
          }};
}

// On the default stream, as the engines are run.
void copy(void* destination, const void* source, std::size_t count) {
  if (on_gpu()) {
    const cuda::DeviceScope scope(0);
    EXPECT_TRUE(call_cuda("cuMemcpy", destination, source, count * sizeof(float)));
  } else {
    std::memcpy(destination, source, count * sizeof(float));
  }
}

std::string read(const std::string& name) {
  std::ifstream file(setting().plans + "/" + name, std::ios::binary);
  return {std::istreambuf_iterator<char>(file), {}};
}

struct Fixture {
  explicit Fixture(const std::string& name)
      : bytes(read(name + ".plan")),
        plan(Plan::parse(std::as_bytes(std::span(bytes)))),
        signature(Signature::parse(read(name + ".signature"))) {
    signature.driver = setting().driver;
    signature.device = on_gpu() ? Device{Device::Type::Cuda, 0} : Device{};
  }

  Engine& engine() {
    if (!loaded) loaded.emplace(plan, std::make_shared<Signature>(signature), allocate);
    return *loaded;
  }

  // Runs the engine on numbers that begin at `first`, and checks both results.
  void expect_right(std::int64_t rows, float first) {
    Floats x(rows * kColumns), y(x.size(), 0.5F), affine(x.size()), sums(rows);
    std::iota(x.begin(), x.end(), first);
    const std::array memory{allocate(4 * x.size()), allocate(4 * x.size()), allocate(4 * x.size()), allocate(4 * rows)};
    copy(memory[0].get(), x.data(), x.size());
    copy(memory[1].get(), y.data(), y.size());
    const Ints shape{rows, kColumns};
    const std::array arguments{Argument{DType::Float32, shape}, Argument{DType::Float32, shape}};
    engine().run(std::array{memory[0].get(), memory[1].get()}, std::array{memory[2].get(), memory[3].get()},
                 signature.check(arguments, {}), nullptr);
    copy(affine.data(), memory[2].get(), affine.size());
    copy(sums.data(), memory[3].get(), sums.size());

    Floats wanted_affine, wanted_sums(rows);
    for (std::size_t index = 0; index < x.size(); ++index) {
      wanted_affine.push_back(x[index] * static_cast<float>(index % kColumns + 1) + y[index]);
      wanted_sums[index / kColumns] += x[index];
    }
    EXPECT_EQ(affine, wanted_affine);
    EXPECT_EQ(sums, wanted_sums);
  }

  std::string bytes;
  Plan plan;
  Signature signature;
  std::optional<Engine> loaded;
};

TEST(Driver, GivesFreshResultsInEveryCall) {
  for (const bool cuda_graphs : {true, false}) {
    Fixture fixture("static");
    fixture.signature.cuda_graphs = cuda_graphs;
    for (const float first : {0.0F, 10.0F, -7.0F}) fixture.expect_right(2, first);
  }
}

TEST(Driver, FollowsShapesAcrossProfiles) {
  for (const bool cuda_graphs : {true, false}) {
    Fixture fixture("dynamic");
    fixture.signature.cuda_graphs = cuda_graphs;
    ASSERT_GT(fixture.signature.profile_count(), 1);
    for (const std::int64_t rows : {2, 64, 1, 32, 2}) fixture.expect_right(rows, static_cast<float>(rows));
  }
}

TEST(Driver, ServesSeveralThreads) {
  Fixture fixture("static");
  fixture.engine();
  std::vector<std::jthread> threads;
  for (const float first : {1.0F, 100.0F, -50.0F}) {
    threads.emplace_back([&fixture, first] {
      for (int call = 0; call < 5; ++call) fixture.expect_right(2, first + static_cast<float>(call));
    });
  }
}

TEST(Driver, ReportsAnOutputOfAnotherShape) {
  Fixture fixture("static");
  fixture.signature.outputs[1].shape = {1};
  EXPECT_THROW(fixture.expect_right(2, 0), ExecutionError);
}

TEST(Driver, RefusesWhatIsNotAnEngine) {
  Fixture fixture("static");
  const std::vector<std::byte> zeros(4096);
  fixture.plan.engine = zeros;
  fixture.plan.network = {};
  try {
    fixture.engine();
    FAIL() << "it loaded";
  } catch (const Error& error) {
    EXPECT_TRUE(std::string_view(error.what()).starts_with("[trtcore.LoadError]")) << error.what();
  }
}

}  // namespace

extern "C" int run_driver_cases(const char* driver, const char* plans) {
  setting() = {driver, plans};
  if (on_gpu() && !call_cuda("cuInit", 0U)) return kSkipped;
  testing::InitGoogleTest();
  return RUN_ALL_TESTS();
}

}  // namespace trtcore::runtime
