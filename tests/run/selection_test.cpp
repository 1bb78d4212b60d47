#include "harness/torch/run/selection.hpp"

#include <gmock/gmock.h>

#include <lockstep/mode.hpp>

namespace lockstep {
namespace {

TEST(Selection, AScenariosUsualModesDoNotHideTheUsersOwn) {
  ASSERT_FALSE(registry().scenarios["canary-clamp"](Size::Small).defaults.modes.empty());
  register_mode("mine", Mode<>{.scenarios = {"canary-clamp"}, .update = [](Update&) {}});
  std::vector<std::string> names;
  for (const Case& chosen : select_cases({"canary-clamp/*"}, {}, References::Refused)) names.push_back(chosen.name);
  EXPECT_THAT(names, testing::Contains("canary-clamp/mine"));
  EXPECT_THAT(names, testing::Not(testing::Contains("canary-clamp/ddp")));
}

TEST(Selection, AnyNumberOfReplicasSuitsTheWholeSuite) {
  for (const std::int64_t replicas : {1, 2, 3, 4}) {
    Options options;
    options.replicas = replicas;
    const auto is_mesh = [](const Case& chosen) { return chosen.config.mesh.size() > 1; };
    EXPECT_EQ(std::ranges::any_of(select_cases({}, options, References::Refused), is_mesh), replicas == 4);
    EXPECT_EQ(select_faults({}, options).size(), registry().faults.size());
  }
}

}  // namespace
}  // namespace lockstep
