#include <gtest/gtest.h>

#include <latch>

#include "harness/torch/train/operator_watch.hpp"
#include "modes/replica_threads.hpp"
#include "tests/run/checks.hpp"

namespace lockstep {
namespace {

TEST(Vmap, BatchesAnUnmodifiedModelWithBatchNormAndDropout) {
  EXPECT_EQ(outcome_of(check_config(Case::make("vgg16-bn/vmap", {.batch = 6, .members = 2}).config)), "pass");
}

TEST(Vmap, CallsAsManyOperatorsForManyMembersAsForFew) {
  const auto operators = [](std::int64_t members) {
    const Case chosen = Case::make("ensemble/vmap", {.members = members});
    const auto trainer = chosen.candidate(chosen.config);
    int count = 0;
    const OperatorWatch watch([&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
      ++count;
      op.callBoxed(stack);
    });
    trainer->train(1);
    return count;
  };
  EXPECT_GT(operators(2), 10);
  EXPECT_EQ(operators(64), operators(2));
}

TEST(ReplicaThreads, RunAtOnceWithTheCallersSettings) {
  const ReplicaThreads threads(3);
  std::latch all_here(3);
  const at::NoGradGuard no_grad;
  threads.run([&](std::int64_t) {
    all_here.arrive_and_wait();
    EXPECT_FALSE(at::GradMode::is_enabled());
  });
}

}  // namespace
}  // namespace lockstep
