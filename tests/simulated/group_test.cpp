// The communicators that a rank opens for its GPU.

#include "harness/torch/distributed/group.hpp"

#include <c10/util/ScopeExit.h>

#include "harness/core/system/sockets.hpp"
#include "harness/torch/distributed/gpu_transport.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "tests/simulated/checks.hpp"

namespace lockstep {
namespace {

TEST(Communicators, EndSoonAfterAStepsTimeoutAndAreOpenedAnewForTiming) {
  std::vector<std::pair<bool, std::chrono::milliseconds>> opened;
  const auto usual = gpu_transport_factory();
  const auto restore = c10::make_scope_exit([&] { gpu_transport_factory() = usual; });
  gpu_transport_factory() = [&](const GpuTransport::Rank& rank) {
    opened.emplace_back(at::globalContext().deterministicAlgorithms(), rank.timeout);
    return usual(rank);
  };
  setenv("GLOO_SOCKET_IFNAME", "lo", 1);
  Group group({.address = "127.0.0.1", .port = free_port()}, std::chrono::seconds(30));
  {
    const Determinism determinism(Determinism::Level::Strict);
    group.use_gpu();
    EXPECT_EQ(&group.for_production(), &group);
  }
  const Production production;
  EXPECT_EQ(&group.for_production(), &group.for_production());
  const std::chrono::minutes minute(1);
  EXPECT_THAT(opened, testing::ElementsAre(testing::Pair(true, minute), testing::Pair(false, minute)));
}

}  // namespace
}  // namespace lockstep
