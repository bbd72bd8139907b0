#include "runtime/signature.h"

#include "support.h"

namespace trtcore::runtime {
namespace {

// Every entry, in the order in which they are written.
constexpr const char* kWhole = R"(trtcore 3
device cuda 1
driver tensorrt
cuda_graphs 0
cast_inputs 1
host 1
specialized 1
symbol n 1 4096 1 2000
symbol m 0 9 3 4
single 0 n
passed m
guard min(n,m)
check an index is out of range:  a\nb
written 0
input float16 1 2 add(mul(2,n),1) 3 the first input
input int64 0 0 unread
ruler int32 1 1 m %size:m
output float32 1 2 -1 div(n,2) output
output int32 1 0 %flag
lane 00ff)";

TEST(SignatureText, IsWrittenAsItWasRead) {
  const Signature signature = Signature::parse(kWhole);
  EXPECT_EQ(signature.str(), kWhole);
  EXPECT_EQ(signature.size_inputs.front().name, "%size:m");
  EXPECT_EQ(signature.actual_driver(), kReferenceDriver);
}

TEST(SignatureText, OfAnEarlierVersionKeepsItsMeaning) {
  for (const int version : {1, 2}) {
    // The engine was built with no profile for n = 1 alone, so the signature must not gain one.
    const Signature old = Signature::parse(text("trtcore ", version, "\nsymbol n 1 8 1 8\ninput bool 1 1 n x"));
    EXPECT_EQ(Signature::parse(old.str()), old);
    EXPECT_EQ(old.located({}, "reference").profile_for({{"n", 2}}), 0);
  }
}

TEST(SignatureText, CannotGainEntriesThroughAField) {
  Signature signature = Signature::parse(kWhole);
  EXPECT_THROW(signature.located({}, "two words"), LoadError);
  signature.inputs.front().name = "x\nhost 0";
  EXPECT_THROW(signature.complete(), LoadError);
}

TEST(Signature, WorksOutItsDerivedFieldsAgainAfterAChange) {
  Signature signature = Signature::parse(kWhole);
  EXPECT_TRUE(signature.open && signature.gives_flag);
  signature.outputs.clear();
  signature.inputs.front().shape = {3, Size::symbol("n")};
  signature.complete();
  EXPECT_FALSE(signature.open || signature.gives_flag);
  EXPECT_EQ(signature.sources, (std::vector<SymbolSource>{{0, 0, 1, 1, 0}}));
  EXPECT_EQ(Signature::parse(signature.str()), signature);
}

TEST(Signature, MovesToAnotherDevice) {
  const Signature on_cpu = Signature::parse("trtcore 3\ndevice cpu\ndriver reference");
  const Signature on_gpu = on_cpu.located(Device::parse("cuda:2"), "reference");
  EXPECT_TRUE(on_gpu.str().starts_with("trtcore 3\ndevice cuda 2\ndriver reference\n"));
  EXPECT_TRUE(on_gpu.following().str().starts_with("trtcore 3\ndevice follow\ndriver reference\n"));
  EXPECT_TRUE(on_cpu.following().str().starts_with("trtcore 3\ndevice follow\ndriver tensorrt\n"));
  EXPECT_EQ(on_gpu.following().located(Device::parse("cpu"), "reference"), on_cpu);
  EXPECT_TRUE(fails_with<LoadError>([] { Device::parse("meta"); }, {"'meta'"}));
}

TEST(Signature, DescribesRangesAndOpenSizes) {
  const Signature signature = Signature::parse(kWhole);
  EXPECT_EQ(signature.describe_shape(signature.inputs[0]), "[3..8193, 3]");
  EXPECT_EQ(signature.describe_shape(signature.outputs[0]), "[?, 0..2048]");
}

TEST(Signature, TheFirstWhoseRangeAndGuardsHoldTakesTheCall) {
  const Signature odd = Signature::parse("trtcore 3\nsymbol n 1 8 1\nguard mod(n,2)\ninput bool 1 1 n x");
  const Signature small = Signature::parse("trtcore 3\nsymbol n 1 4 1\ninput bool 1 1 n x");
  const auto chosen = [&](std::int64_t size) {
    return first_accepting(std::array{&odd, &small}, std::array{Argument{DType::Bool, {&size, 1}}});
  };
  EXPECT_EQ(chosen(3), 0);
  EXPECT_EQ(chosen(4), 1);
  EXPECT_EQ(chosen(6), std::nullopt);
}

}  // namespace
}  // namespace trtcore::runtime
