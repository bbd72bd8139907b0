// Calls that are padded to a bucket, on a simulated GPU.
#include <algorithm>
#include <list>
#include <numeric>

#include "negation.h"

namespace trtcore::runtime {
namespace {

// The bucket of 4 by 8 is the cheapest, though it is listed second. Only the general profile takes 9 rows.
constexpr const char* kSignature =
    "trtcore 3\ndevice cuda 0\ndriver bucketed\npadded 0 mul(n,m)\nsymbol n 1 9 8 4 2\nsymbol m 1 20 16 8 20\n"
    "input int32 1 4 n 3 m 2 x\noutput int32 1 4 n 3 m 2 y\ncuda_graphs ";

struct Log {
  int contexts = 0;
  int enqueues = 0;
  Ints shape;
};

// Adds the two true sizes to each element, as hundreds and ones.
struct Bucketed : Driver, DriverContext {
  explicit Bucketed(Log* shared) : log(shared) {}
  std::unique_ptr<DriverContext> create_context(std::size_t /*profile*/, Use /*use*/, Stream /*stream*/) override {
    ++log->contexts;
    return std::make_unique<Bucketed>(log);
  }
  std::size_t scratch_bytes() override { return 0; }
  std::vector<Ints> bind(const std::vector<Buffer>& inputs, const std::vector<Buffer>& outputs,
                         void* /*scratch*/) override {
    EXPECT_EQ(inputs.back().binding->name, kSizesName);
    call = {inputs, outputs};
    return {inputs[0].shape};
  }
  void enqueue(Stream stream) override {
    ++log->enqueues;
    cuda::submit(stream, [bound = call, seen = log] {
      const auto* const sizes = static_cast<int*>(bound.inputs[1].address);
      EXPECT_GT(sizes[0], 0);
      seen->shape = bound.inputs[0].shape;
      const std::span input(static_cast<int*>(bound.inputs[0].address), bound.inputs[0].bytes() / sizeof(int));
      std::ranges::transform(input, static_cast<int*>(bound.outputs[0].address),
                             [&](int x) { return x + (100 * sizes[0]) + sizes[1]; });
    });
  }
  bool capturable(Stream /*stream*/) override { return true; }

  Log* log;
  Call call;
};

struct Request {
  Request(int rows, int columns) : n(rows), m(columns), input(std::size_t{6} * n * m), output(input.size()) {
    std::iota(input.begin(), input.end(), 0);
  }
  void run(Engine& engine, Stream stream) {
    engine.run(std::array<void*, 1>{input.data()}, std::array<void*, 1>{output.data()}, {{"n", n}, {"m", m}}, stream);
  }
  bool right() const {
    return std::ranges::equal(input, output, [&](int x, int y) { return y == x + (100 * n) + m; });
  }

  int n;
  int m;
  std::vector<int> input;
  std::vector<int> output;
};

// Whether CUDA graphs are on.
class Buckets : public testing::TestWithParam<bool> {
 protected:
  std::shared_ptr<Engine> load() {
    register_driver("bucketed", [&](const Plan&, const Signature&) { return std::make_unique<Bucketed>(&log); });
    const auto signature = std::make_shared<Signature>(Signature::parse(text(kSignature, GetParam())));
    return std::make_shared<Engine>(Plan{}, signature, allocate_plainly);
  }

  Log log;
};

TEST_P(Buckets, ACallRunsInTheCheapestThatHoldsIt) {
  const auto engine = load();
  for (const auto& [n, m, rows, columns] :
       {std::array{1, 1, 4, 8}, {4, 8, 4, 8}, {2, 9, 2, 20}, {3, 9, 8, 16}, {9, 2, 9, 2}, {3, 17, 3, 17}}) {
    Request request(n, m);
    request.run(*engine, nullptr);
    cuda::finish(nullptr);
    EXPECT_TRUE(request.right());
    EXPECT_EQ(log.shape, (Ints{rows, 3, columns, 2}));
  }
}

TEST_P(Buckets, OneGraphServesEverySizeThatIsQueuedUp) {
  const auto engine = load();
  std::list<Request> requests;
  for (int n = 8; n > 0; --n) {
    for (int m = 16; m > 0; --m) requests.emplace_back(n, m).run(*engine, nullptr);
  }
  cuda::finish(nullptr);
  EXPECT_TRUE(std::ranges::all_of(requests, &Request::right));
  EXPECT_EQ(log.contexts, 3);
  // Each bucket is run once and recorded once.
  EXPECT_EQ(log.enqueues, GetParam() ? 6 : std::ssize(requests));
}

TEST_P(Buckets, TheCallersGraphHoldsSeveralSizesOfOneBucket) {
  const auto engine = load();
  const cuda::Handle stream = cuda::create_stream();
  std::array requests{Request(3, 5), Request(2, 7)};
  const cuda::Handle graph = cuda::capture(stream.get(), [&] {
    for (Request& request : requests) request.run(*engine, stream.get());
  });
  cuda::launch(graph, stream.get());
  cuda::finish(stream.get());
  EXPECT_TRUE(std::ranges::all_of(requests, &Request::right));
}

TEST(Padding, ABucketThatWastesTooMuchIsLeftToTheGeneralProfile) {
  Signature signature = Signature::parse(text(kSignature, 1));
  signature.padding = Padding{Size::symbol("n") * Size::symbol("m"), 4};
  signature = Signature::parse(signature.str());
  EXPECT_EQ(signature.profile_for({{"n", 1}, {"m", 7}}), 0);
  EXPECT_EQ(signature.profile_for({{"n", 1}, {"m", 8}}), 2);
}

TEST(Padding, NeedsSizesThatChangeAndAreDeclared) {
  EXPECT_THROW(Signature::parse("trtcore 3\npadded 0 1"), LoadError);
  EXPECT_THROW(Signature::parse(text(kSignature, "1\npadded 0 k")), LoadError);
}

INSTANTIATE_TEST_SUITE_P(WithAndWithoutGraphs, Buckets, testing::Bool());

}  // namespace
}  // namespace trtcore::runtime
