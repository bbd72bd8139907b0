#include <cmath>
#include <limits>

#include "common/size.h"
#include "common/size_reader.h"
#include "common/weights.h"
#include "support.h"

namespace trtcore {
namespace {

TEST(Size, EqualPolynomialsCompareEqual) {
  const Size n = Size::symbol("n");
  const Size m = Size::symbol("m");
  EXPECT_EQ((n + 1) * (n - 1), n * n - 1);
  EXPECT_EQ(n * m, m * n);
  EXPECT_EQ(floor_div(n * 4 + 6, 2), n * 2 + 3);
  EXPECT_EQ(floor_div(n - 1, 2) + 1, floor_div(n + 1, 2));
  EXPECT_EQ(n - n, 0);
  EXPECT_NE(n, m);
}

TEST(Size, DividesAsPythonDoes) {
  const Size n = Size::symbol("n");
  EXPECT_EQ(floor_div(n, 2).evaluate({{"n", -7}}), -4);
  EXPECT_EQ(mod(n, 3).evaluate({{"n", -7}}), 2);
  EXPECT_EQ(mod(n, -3).evaluate({{"n", 7}}), -2);
  EXPECT_EQ(ceil_div(n, 4).evaluate({{"n", 9}}), 3);
  EXPECT_THROW(floor_div(1, n).evaluate({{"n", 0}}), InputError);
}

TEST(Size, TextRoundTripsAndBoundsHoldEveryValue) {
  const Size n = Size::symbol("n");
  const Size size = min(mod(-n, 7) * n, 40) - floor_div(100, n) + max(n - 5, 0);
  EXPECT_EQ(SizeReader().read(size.str()), size);
  const auto [low, high] = size.bounds({{"n", {1, 30}}});
  for (std::int64_t value = 1; value <= 30; ++value) {
    EXPECT_LE(low, size.evaluate({{"n", value}}));
    EXPECT_GE(high, size.evaluate({{"n", value}}));
  }
}

TEST(Size, RefusesMalformedText) {
  for (const char* source : {"", "add(1", "add(1,2))", "pow(2,3)", "add(,1)", "div(n,0)", "add(9223372036854775807,1)",
                             "mul(mul(4294967296,n),4294967296)", "div(-9223372036854775808,-1)"}) {
    EXPECT_THROW(SizeReader().read(source), LoadError) << source;
  }
}

TEST(Size, NeverOverflows) {
  const Size n = Size::symbol("n");
  constexpr std::int64_t kLeast = std::numeric_limits<std::int64_t>::min();
  EXPECT_THROW(n + kLeast - 1, Unsupported);
  EXPECT_THROW((n * n).evaluate({{"n", 1LL << 32}}), InputError);
  EXPECT_THROW(floor_div(kLeast, n).evaluate({{"n", -1}}), InputError);
  EXPECT_EQ(floor_div(n + kLeast, 3).evaluate({{"n", 2}}), (kLeast + 2) / 3);
}

TEST(Size, RefusesTextThatWouldExplode) {
  std::string remainders = "n";
  std::string products = "n";
  for (int level = 0; level < 60; ++level) {
    remainders = text("mod(", remainders, ",m", level, ")");
    products = text("mul(", products, ",add(1,m", level, "))");
  }
  EXPECT_TRUE(fails_with<LoadError>([&] { SizeReader().read(remainders); }, {"too large"}));
  EXPECT_TRUE(fails_with<LoadError>([&] { SizeReader().read(products); }, {"too large"}));
}

TEST(Weights, RoundsHalvesToNearestEven) {
  EXPECT_EQ(rounded_to(DType::Float16, 2049.0).real(), 2048);
  EXPECT_EQ(rounded_to(DType::Float16, 2051.0).real(), 2052);
  EXPECT_EQ(rounded_to(DType::Float16, 65519.0).real(), 65504);
  EXPECT_EQ(rounded_to(DType::Float16, -0x1p-24).real(), -0x1p-24);
  EXPECT_EQ(rounded_to(DType::Float16, 0x1p-25).real(), 0);
  EXPECT_EQ(rounded_to(DType::BFloat16, 257.0).real(), 256);
  EXPECT_EQ(rounded_to(DType::BFloat16, 259.0).real(), 260);
  EXPECT_TRUE(std::isinf(rounded_to(DType::Float16, 65520.0).real()));
  EXPECT_TRUE(std::isnan(rounded_to(DType::Float16, std::nan("")).real()));
}

TEST(Weights, KeepsEveryBitOfAnInteger) {
  constexpr std::int64_t kLargest = std::numeric_limits<std::int64_t>::max();
  EXPECT_EQ(rounded_to(DType::Int64, kLargest - 1).integer(), kLargest - 1);
  EXPECT_EQ(rounded_to(DType::UInt8, 300).integer(), 44);
}

}  // namespace
}  // namespace trtcore
