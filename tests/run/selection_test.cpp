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

}  // namespace
}  // namespace lockstep
