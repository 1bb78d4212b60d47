#include "harness/core/bisect/repository.hpp"

#include <fmt/format.h>

#include <sstream>

#include "harness/core/system/job.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/core/system/usage_error.hpp"

namespace lockstep {
namespace {

Finished git(const std::string& folder, const std::vector<std::string>& arguments) {
  const Finished run = run_process({"sh", "-c", entering(folder) + "exec git " + quoted_for_shell(arguments)});
  throw_if_interrupted();
  return run;
}

std::string output_of(const Finished& run) {
  require_success(run, "git");
  return run.output.substr(0, run.output.find_last_not_of('\n') + 1);
}

}  // namespace

std::string entering(const std::filesystem::path& folder) {
  return fmt::format("unset GIT_DIR GIT_WORK_TREE GIT_INDEX_FILE; cd {} || exit; ", quoted_for_shell({folder}));
}

Repository::Repository() {
  const Finished top = git(".", {"rev-parse", "--show-toplevel"});
  if (top.status != 0) throw UsageError("bisect must be run in a git checkout: " + last_words(top.output));
  folder_ = output_of(top);
}

std::string Repository::resolve(const std::string& flag, const std::string& name) const {
  const Finished found = git(folder_, {"rev-parse", "--verify", "--quiet", "--end-of-options", name + "^{commit}"});
  if (found.status != 0)
    throw UsageError(fmt::format("{} {} is no commit of {}; a shallow clone may lack it", flag, name, folder_));
  return output_of(found);
}

bool Repository::is_ancestor(const std::string& older, const std::string& newer) const {
  return git(folder_, {"merge-base", "--is-ancestor", older, newer}).status == 0;
}

std::string Repository::title(const std::string& commit) const {
  return output_of(git(folder_, {"rev-list", "--max-count=1", "--oneline", commit, "--"}));
}

std::vector<std::string> Repository::suspects(const std::string& bad, const std::vector<std::string>& good) const {
  std::vector<std::string> arguments{"rev-list", "--bisect-all", bad, "--not"};
  arguments.insert(arguments.end(), good.begin(), good.end());
  arguments.emplace_back("--");
  std::istringstream lines(output_of(git(folder_, arguments)));
  std::vector<std::string> commits;
  for (std::string line; std::getline(lines, line);) commits.push_back(line.substr(0, line.find(' ')));
  return commits;
}

void Repository::check_out(const std::string& commit, const std::filesystem::path& folder) const {
  require_success(git(folder_, {"clone", "--quiet", "--shared", "--no-checkout", ".", folder}), "git clone");
  require_success(git(folder, {"checkout", "--quiet", "--detach", commit}), "git checkout");
}

}  // namespace lockstep
