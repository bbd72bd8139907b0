#include <gtest/gtest.h>

#include "network/layers.h"
#include "padding/layout.h"
#include "padding/pad.h"

namespace trtcore::padding {
namespace {

Size b() { return Size::symbol("b"); }
Size n() { return Size::symbol("n"); }
Domain domain(std::vector<Size> guards = {}) { return {{{"b", {1, 8}}, {"n", {1, 64}}}, std::move(guards)}; }
Size is_even(const Size& size) { return 1 - mod(size, 2); }

// Pads the network of one input of shape [b, n], and gives its number of layers.
std::size_t padded_layers(const std::function<net::Tensor(const net::Tensor&)>& model) {
  net::Builder builder(domain().ranges(), {});
  const net::Network network = builder.finish({model(builder.input(DType::Float32, {b(), n()}))});
  return pad(network, {"b", "n"}, domain(), {}).layers.size();
}

TEST(Domain, ProvesThatASizeGrows) {
  for (const Size& size :
       {b() * n() + 1, floor_div(n() - 1, 2), min(n(), 9), floor_div(b() * n(), b()), n() - floor_div(n(), 2)}) {
    EXPECT_TRUE(domain().grows(size)) << size;
  }
  for (const Size& size : {64 - n(), mod(n(), 4), floor_div(n(), b()), n() - b(), floor_div(n(), -2)}) {
    EXPECT_FALSE(domain().grows(size)) << size;
  }
}

TEST(Domain, UsesTheGuards) {
  EXPECT_FALSE(domain().are_same(floor_div(n(), 2) * 2, n()));
  EXPECT_TRUE(domain({is_even(n())}).are_same(floor_div(n(), 2) * 2, n()));
  EXPECT_FALSE(domain().is_positive(n() - 1));
  EXPECT_TRUE(domain({is_even(n())}).is_positive(n() - 1));
}

TEST(Layout, MergedAxesComeApartWithoutMoving) {
  const Layout rows{{1}, {b(), n()}, {768}};
  EXPECT_EQ(reshaped({{b()}, {n()}, {768}}, {1, b() * n(), 768}, domain()), rows);
  EXPECT_EQ(reshaped(rows, {b(), n(), 12, 64}, domain()), (Layout{{b()}, {n()}, {12}, {64}}));
  EXPECT_EQ(reshaped({{b()}, {12}, {n()}}, {b() * 4, n() * 3}, domain()), (Layout{{b() * 4}, {3, n()}}));
}

TEST(Layout, AReshapeAcrossThePaddingMustMoveElements) {
  EXPECT_FALSE(reshaped({{b()}, {n()}}, {n(), b()}, domain()));
  EXPECT_FALSE(reshaped({{b() * n()}}, {b(), n()}, domain()));
  EXPECT_FALSE(reshaped({{n() * 2}}, {2, n()}, domain()));
  EXPECT_FALSE(reshaped({{2}, {n()}}, {n(), 2}, domain()));
}

TEST(Pad, RefusesALayerWithoutARule) {
  const auto unknown = [](const net::Tensor& x) { return x.builder->add("novel", {x}, {}, {x.dtype, x.shape}); };
  EXPECT_THROW(padded_layers(unknown), Unsupported);
}

TEST(Pad, RefusesABroadcastThatOnlySomeCallsMake) {
  EXPECT_THROW(padded_layers([](const net::Tensor& x) { return x + transpose(x, 0, 1); }), Unsupported);
}

TEST(Pad, RefusesMasksThatWouldOutweighALargeNetwork) {
  const auto means = [](int count) {
    return [count](net::Tensor x) {
      for (int each = 0; each < count; ++each) x = x - reduce("AVG", x, {1}, true);
      return x;
    };
  };
  EXPECT_GT(padded_layers(means(10)), 40);
  EXPECT_THROW(padded_layers(means(200)), Unsupported);
}

}  // namespace
}  // namespace trtcore::padding
