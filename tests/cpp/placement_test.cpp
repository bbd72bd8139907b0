#include <gtest/gtest.h>

#include "placement/view.h"

namespace trtcore::placement {
namespace {

View matrix(std::int64_t rows, std::int64_t columns) { return View::whole(0, {rows, columns}, {0, 1}); }

TEST(Views, AnImageWithItsChannelsLastIsDenseInThatOrder) {
  const View image = View::whole(0, {2, 8, 3, 5}, {0, 2, 3, 1});
  EXPECT_EQ(image.strides(), (Ints{120, 1, 40, 8}));
  EXPECT_FALSE(image.is_dense());
  EXPECT_TRUE(image.permuted({0, 2, 3, 1}).is_dense());
}

TEST(Views, AxesThatAReshapeMergesCanBeSplitAgain) {
  const View merged = matrix(4, 6).permuted({1, 0}).reshaped({24}).value_or(View{});
  EXPECT_EQ(merged.shape(), Ints{24});
  EXPECT_EQ(merged.strides(), std::nullopt);
  EXPECT_EQ(merged.reshaped({2, 3, 4}).value_or(View{}).strides(), (Ints{3, 1, 6}));
}

TEST(Views, AReshapeAcrossRunsHasNoView) { EXPECT_FALSE(matrix(4, 6).permuted({1, 0}).reshaped({4, 6})); }

TEST(Views, GatherTheElementsOfAConstant) {
  const Weights weights = Weights::of(DType::Float16, Ints{0, 1, 2, 3, 4, 5});
  EXPECT_EQ(gathered(weights, matrix(2, 3).permuted({1, 0})).floats(), (std::vector<float>{0, 3, 1, 4, 2, 5}));
}

}  // namespace
}  // namespace trtcore::placement
