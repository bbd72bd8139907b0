#include "runtime/profiles.h"

#include "common/extremes.h"
#include "common/size_reader.h"
#include "runtime/driver_policy.h"
#include "support.h"

namespace trtcore::runtime {
namespace {

Interval extremes_of(const char* size, Interval n) {
  return extremes(SizeReader().read(size), {{"n", n}, {"m", {2, 5}}});
}

TEST(Extremes, AreExactWhereBoundsAreNot) {
  EXPECT_EQ(extremes_of("add(n,mul(-1,div(n,2)))", {1, 9}), (Interval{1, 5}));
  EXPECT_EQ(extremes_of("mul(m,add(n,mul(-1,div(n,2))))", {1, 9}), (Interval{2, 25}));
  EXPECT_EQ(extremes_of("mod(n,4)", {2, 9}), (Interval{0, 3}));
  EXPECT_EQ(extremes_of("div(12,n)", {0, 4}), (Interval{0, 12}));
  EXPECT_EQ(extremes_of("7", {1, 9}), (Interval{7, 7}));
}

TEST(Extremes, HoldEveryValueWhereTheyCannotBeExact) {
  for (const std::int64_t high : {std::int64_t{9}, std::int64_t{1} << 40}) {
    const Interval found = extremes_of("mul(m,mod(n,4))", {1, high});
    EXPECT_LE(found.low, 0);
    EXPECT_GE(found.high, 15);
  }
}

std::vector<Profile> profiles_for(const Ints& optimal, bool specialized) {
  const std::vector<Symbol> symbols{{"n", {1, 8}, optimal}};
  return optimization_profiles(
      {{"x", shape_range({Size::symbol("n") * 2, 3}, symbols)}, {"fixed", shape_range({3}, symbols)}}, specialized);
}

Profile rows(std::int64_t smallest, std::int64_t optimal, std::int64_t largest) {
  return {{"x", {Ints{smallest, 3}, Ints{optimal, 3}, Ints{largest, 3}}}};
}

TEST(Profiles, EachOptimumHasOne) {
  EXPECT_EQ(profiles_for({2, 7}, false), (std::vector{rows(2, 4, 16), rows(2, 14, 16)}));
  EXPECT_TRUE(optimization_profiles({{"fixed", shape_range({3}, {})}}, true).empty());
}

TEST(Profiles, OneForSizeOneIsNarrowOnlyBesideAWholeOne) {
  EXPECT_EQ(profiles_for({1, 7}, false), (std::vector{rows(2, 2, 2), rows(2, 14, 16)}));
  EXPECT_EQ(profiles_for({1}, false), (std::vector{rows(2, 2, 16)}));
  EXPECT_EQ(find_singles(std::vector<Symbol>{{"n", {1, 8}, {1, 4}}, {"m", {0, 8}, {1, 1}}}),
            (std::vector<Single>{{0, "n"}}));
  EXPECT_TRUE(find_singles(std::vector<Symbol>{{"n", {1, 8}, {1, 4}}, {"m", {1, 8}, {4, 1}}}).empty());
}

TEST(Profiles, SpecializedOnesFollowAWholeOne) {
  EXPECT_EQ(profiles_for({1, 7}, true), (std::vector{rows(2, 2, 16), rows(2, 2, 2), rows(14, 14, 14)}));
}

TEST(Profiles, NoSizeIsNegative) {
  EXPECT_EQ(shape_range({Size::symbol("n") - 3}, std::vector<Symbol>{{"n", {1, 8}, {4}}}).smallest, Ints{0});
}

Signature ranged(const char* options) {
  return Signature::parse(text("trtcore 3\nsymbol n 1 8 2 4\npassed n\n", options));
}

TEST(DriverPolicy, AProfileWithOneShapeIsRecordedAtOnce) {
  EXPECT_EQ(use_for(Signature::parse("trtcore 3"), 0), Use::Captured);
  EXPECT_EQ(use_for(ranged(""), 1), Use::Staged);
  EXPECT_EQ(use_for(ranged("specialized 1"), 0), Use::Staged);
  EXPECT_EQ(use_for(ranged("specialized 1"), 1), Use::Captured);
  EXPECT_EQ(use_for(ranged("specialized 1\ncuda_graphs 0"), 1), Use::Direct);
}

TEST(DriverPolicy, OnlyAContextWithOneShapeGetsKernelsForIt) {
  EXPECT_EQ(context_settings(ranged(""), 1, Use::Captured, 2), (ContextSettings{1, true}));
  EXPECT_EQ(context_settings(ranged(""), 1, Use::Staged, 2), (ContextSettings{1, false}));
  EXPECT_EQ(context_settings(ranged("specialized 1"), 0, Use::Direct, 3), (ContextSettings{0, false}));
  EXPECT_EQ(context_settings(ranged("specialized 1"), 2, Use::Direct, 3), (ContextSettings{2, true}));
}

TEST(DriverPolicy, AnEngineWithOneProfileUsesItForAll) {
  EXPECT_EQ(context_settings(ranged("specialized 1"), 2, Use::Direct, 1), (ContextSettings{0, false}));
}

TEST(DriverPolicy, RefusedShapesAreNamed) {
  EXPECT_EQ(describe_refused_shapes({{"a", {2, 3}}, {"b", {}}}, "why"),
            "the model does not take the shapes 'a' [2, 3], 'b' []: why");
}

}  // namespace
}  // namespace trtcore::runtime
