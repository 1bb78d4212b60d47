#include <gtest/gtest.h>

#include "harness/torch/run/case.hpp"

namespace lockstep {
namespace {

detail::Source source(std::int64_t stream, const at::Tensor& samples, at::ScalarType dtype = at::kDouble) {
  return {at::scalar_tensor(stream, at::kLong), samples, dtype};
}

Noise noise(std::int64_t stream, const at::Tensor& samples, at::ScalarType dtype = at::kDouble) {
  return Noise(source(stream, samples, dtype));
}

TEST(Noise, FollowsTheSampleAndNotItsPlaceOrFormat) {
  const at::Tensor all = noise(1, at::arange(10)).uniform({3});
  const at::Tensor some = at::tensor({7, 2}, at::kLong);
  EXPECT_TRUE(noise(1, some).uniform({3}).equal(all.index_select(0, some)));
  EXPECT_TRUE(noise(1, at::arange(10), at::kFloat).uniform({3}).to(at::kDouble).equal(all));
}

TEST(Noise, IsIndependentOverSamplesElementsDrawsAndStreams) {
  Noise first = noise(1, at::arange(400));
  const at::Tensor x = first.normal({500});
  EXPECT_NEAR(x.mean().item<double>(), 0, 0.01);
  EXPECT_NEAR(x.var().item<double>(), 1, 0.015);
  EXPECT_NEAR(x.pow(4).mean().item<double>(), 3, 0.1);
  for (const at::Tensor& other :
       {x.roll(1, 0), x.roll(1, 1), first.normal({500}), noise(2, at::arange(400)).normal({500})}) {
    EXPECT_NEAR((x * other).mean().item<double>(), 0, 0.01);
  }
}

TEST(Noise, DropoutKeepsTheMeanAndRestsInEvaluation) {
  const at::Tensor ones = at::ones({100, 1000}, at::kDouble);
  const at::Tensor dropped = Context(source(1, at::arange(100)), true).dropout(ones, 0.25);
  EXPECT_NEAR((dropped == 0).to(at::kDouble).mean().item<double>(), 0.25, 0.01);
  EXPECT_NEAR(dropped.mean().item<double>(), 1, 0.01);
  EXPECT_TRUE(Context(source(1, at::arange(100)), false).dropout(ones, 0.25).equal(ones));
}

TEST(DataLoader, MeetsAShortBatchAndANewShuffleWithinTheDefaultSteps) {
  const TrainingConfig config = Case::make("vgg16/data-parallel").config;
  DataLoader loader(config);
  std::vector<std::int64_t> sizes(kDefaultSteps);
  for (std::int64_t step = 0; step < kDefaultSteps; ++step) sizes[step] = loader.samples(step, 0).size(0);
  EXPECT_EQ(sizes, (std::vector<std::int64_t>{24, 24, 19, 24, 24}));
  EXPECT_FALSE(loader.samples(0, 0).equal(loader.samples(3, 0)));
  EXPECT_FALSE(loader.samples(0, 0).equal(loader.samples(0, 1)));
}

}  // namespace
}  // namespace lockstep
