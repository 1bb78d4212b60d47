#include "harness/core/upgrade/script.hpp"

#include <fmt/format.h>

#include "harness/core/system/credentials.hpp"
#include "harness/core/system/shell.hpp"

namespace lockstep {

CaseResult check_upgrade(const std::vector<std::string>& script, const Installation& from, const Installation& to,
                         const DiffOptions& options) {
  const auto under = [&](const Installation& side) {
    return Side{.label = fmt::format("{} under {}", script.front(), side.name),
                .launch = in_shell("exec " + quoted_for_shell({side.path}) + " " + quoted_for_shell(script))};
  };
  CaseResult result = diff_trainings(under(from), under(to), options);
  if (const Named<std::string> facts = std::exchange(result.environment, {}); !facts.empty()) {
    result.upgrade = {.from = {.version = facts["reference_torch"]}, .to = {.version = facts["libtorch"]}};
    result.notes.push_back(
        fmt::format("The reference is torch {}, and the candidate {}.", facts["reference_torch"], facts["libtorch"]));
  }
  result.name = script.front();
  std::vector<std::string> words{"--script", script.front()};
  if (options.steps) words.push_back(fmt::format("--steps={}", *options.steps));
  if (options.until > 0) words.push_back(fmt::format("--until={}", options.until));
  if (options.seed) words.push_back(fmt::format("--seed={}", *options.seed));
  if (script.size() > 1) words.emplace_back("--");
  words.insert(words.end(), script.begin() + 1, script.end());
  result.replay = without_credentials(upgrade_command(from, to, words));
  return result;
}

}  // namespace lockstep
