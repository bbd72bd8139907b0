#include <array>

#include "runtime/engine.h"
#include "support.h"

namespace trtcore::runtime {
namespace {

constexpr const char* kSignature = R"(trtcore 1
device cpu
driver reference
symbol n 1 8 2 7
guard min(1,max(0,mul(add(n,-5),add(n,-5))))
input float32 1 2 n 3 first input
input int64 0 1 mul(2,n) second
output float32 1 1 add(n,1) output)";

SymbolValues check(const Ints& first, const Ints& second, DType dtype = DType::Float32) {
  const std::array arguments{Argument{dtype, first}, Argument{DType::Int64, second}};
  return Signature::parse(kSignature).check(arguments, {});
}

TEST(Signature, FindsSymbolsAndProfiles) {
  EXPECT_EQ(check({4, 3}, {8}), (SymbolValues{{"n", 4}}));
  EXPECT_EQ(Signature::parse(kSignature).profile_for({{"n", 1}}), 0);
  EXPECT_EQ(Signature::parse(kSignature).profile_for({{"n", 6}}), 1);
}

TEST(Signature, NamesTheInputWhatWasExpectedWhatCameAndTheRemedy) {
  EXPECT_TRUE(fails_with<InputError>([] { check({4, 3}, {8}, DType::Float16); },
                                     {"'first input'", "float32", "float16", "cast_inputs=True"}));
  EXPECT_TRUE(fails_with<InputError>([] { check({3}, {8}); }, {"[1..8, 3]", "[3]", "2 axes"}));
  EXPECT_TRUE(fails_with<InputError>([] { check({9, 3}, {18}); }, {"[1..8, 3]", "[9, 3]", "max_shape"}));
  EXPECT_TRUE(fails_with<InputError>([] { check({4, 4}, {8}); }, {"[1..8, 3]", "[4, 4]", "axis 1"}));
  EXPECT_TRUE(fails_with<InputError>([] { check({4, 3}, {7}); }, {"'second'", "size 8", "'first input'"}));
  EXPECT_TRUE(fails_with<InputError>([] { check({5, 3}, {10}); }, {"another path", "[5, 3]"}));
  EXPECT_TRUE(fails_with<InputError>([] { Signature::parse(kSignature).check({}, {}); }, {"2 tensors", "got 0"}));
}

TEST(Signature, RefusesTextThatItCannotTrust) {
  for (const char* source :
       {"", "other 1", "trtcore 99", "trtcore 1\nnews 1", "trtcore 1\nsymbol n 1 8 2", "trtcore 1\ninput float32 1 2 4",
        "trtcore 1\ninput float32 1 -1 x", "trtcore 1\ninput float32 1 1 n x", "trtcore 1\nguard n",
        "trtcore 1\npassed n", "trtcore 1\nsymbol n 8 1 2\npassed n"}) {
    EXPECT_THROW(Signature::parse(source), LoadError) << source;
  }
}

TEST(Signature, AProfileForOneTakesNoOtherSize) {
  const std::string source = "trtcore 2\nsymbol n 1 99 1 64\npassed n\nsingle ";
  EXPECT_EQ(Signature::parse(source + "0 n").profile_for({{"n", 1}}), 0);
  EXPECT_EQ(Signature::parse(source + "0 n").profile_for({{"n", 2}}), 1);
  EXPECT_THROW(Signature::parse(source + "2 n"), LoadError);
  EXPECT_THROW(Signature::parse(source + "0 m"), LoadError);
}

TEST(Signature, ASpecializedProfileTakesOnlyItsOptimum) {
  const auto signature =
      Signature::parse("trtcore 2\nspecialized 1\nsymbol n 1 99 4 64\nsymbol m 1 9 2 3\npassed n\npassed m");
  EXPECT_EQ(signature.profile_count(), 3);
  EXPECT_EQ(signature.profile_for({{"n", 4}, {"m", 2}}), 1);
  EXPECT_EQ(signature.profile_for({{"n", 64}, {"m", 3}}), 2);
  EXPECT_EQ(signature.profile_for({{"n", 4}, {"m", 3}}), 0);
  EXPECT_EQ(signature.profile_for({{"n", 63}, {"m", 3}}), 0);
}

TEST(Plan, RoundTripsAndRefusesEveryTruncation) {
  const std::string digest(Plan::kDigestBytes, 'd');
  const std::string packed = Plan::header(digest, {0, 3, 0, 0}) + "abc";
  const Bytes bytes = std::as_bytes(std::span(packed));
  EXPECT_TRUE(std::ranges::equal(Plan::parse(bytes).engine, bytes.last(3)));
  EXPECT_EQ(Plan::parse(bytes).digest, digest);
  for (std::size_t size = 0; size < bytes.size(); ++size) EXPECT_THROW(Plan::parse({bytes.data(), size}), LoadError);
}

// Fills its output with the number of inputs that were bound, and claims the length that it is told to.
struct CountingDriver : Driver, DriverContext {
  explicit CountingDriver(std::int64_t length) : claimed_length(length) {}

  std::unique_ptr<DriverContext> create_context(std::size_t /*profile*/, Use /*use*/, Stream /*stream*/) override {
    return std::make_unique<CountingDriver>(claimed_length);
  }
  std::size_t scratch_bytes() override { return 0; }
  std::vector<Ints> bind(const std::vector<Buffer>& inputs, const std::vector<Buffer>& outputs,
                         void* /*scratch*/) override {
    call = {inputs, outputs};
    return {{claimed_length}};
  }
  void enqueue(Stream /*stream*/) override {
    std::fill_n(static_cast<float*>(call.outputs[0].address), claimed_length, call.inputs.size());
  }
  bool capturable(Stream /*stream*/) override { return false; }

  std::int64_t claimed_length;
  Call call;
};

std::array<float, 3> run_with_claimed_length(std::int64_t length) {
  register_driver("reference", [=](const Plan&, const Signature&) { return std::make_unique<CountingDriver>(length); });
  Engine engine({}, std::make_shared<Signature>(Signature::parse(kSignature)), nullptr);
  std::array<float, 6> input{};
  std::array<float, 3> output{};
  engine.run(std::array<void*, 2>{input.data(), nullptr}, std::array<void*, 1>{output.data()}, {{"n", 2}}, nullptr);
  return output;
}

TEST(Engine, BindsOnlyTheInputsThatTheEngineHas) { EXPECT_EQ(run_with_claimed_length(3), (std::array{1.F, 1.F, 1.F})); }

TEST(Engine, NeverRunsAnEngineThatWouldOverrunItsOutput) {
  EXPECT_TRUE(fails_with<ExecutionError>([] { run_with_claimed_length(4); }, {"'output'", "[4]", "[3]"}));
}

TEST(Engine, AsksTheDriverForASizeThatTheSignatureLeavesOpen) {
  register_driver("reference", [](const Plan&, const Signature&) { return std::make_unique<CountingDriver>(5); });
  const char* text = "trtcore 1\ndevice cpu\ndriver reference\nhost 1\ninput float32 1 0 x\noutput float32 1 1 -1 y";
  Engine engine({}, std::make_shared<Signature>(Signature::parse(text)), nullptr);
  float input = 0;
  std::vector<float> output;
  const auto allocate = [&](DType /*dtype*/, const Ints& shape) {
    output.resize(shape.at(0));
    return output.data();
  };
  engine.run_open(std::array<void*, 1>{&input}, allocate, {}, nullptr);
  EXPECT_EQ(output, std::vector(5, 1.F));
}

TEST(Signature, ListsChecksAndWrittenInputs) {
  const std::string source = "trtcore 3\ninput int64 1 0 x\ncheck the first one\ncheck another\n";
  const Signature plain = Signature::parse(source + "written 0");
  EXPECT_EQ(plain.checks, (std::vector<std::string>{"the first one", "another"}));
  EXPECT_FALSE(plain.gives_flag);
  EXPECT_TRUE(Signature::parse(source + "output int32 1 0 %flag").gives_flag);
  EXPECT_THROW(Signature::parse(source + "output int8 1 0 %flag"), LoadError);
  EXPECT_THROW(Signature::parse(source + "written 1"), LoadError);
}

}  // namespace
}  // namespace trtcore::runtime
