#include "harness/core/bisect/repository.hpp"

#include <fmt/format.h>

#include <sstream>

#include "harness/core/system/credentials.hpp"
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

/// The first word of each line.
std::vector<std::string> commits_in(const Finished& run) {
  std::istringstream lines(output_of(run));
  std::vector<std::string> commits;
  for (std::string line; std::getline(lines, line);) commits.push_back(line.substr(0, line.find(' ')));
  return commits;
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
  std::vector<std::string> arguments{"rev-list", "--bisect-all", "--ancestry-path", bad, "--not"};
  arguments.insert(arguments.end(), good.begin(), good.end());
  arguments.emplace_back("--");
  return commits_in(git(folder_, arguments));
}

std::vector<std::string> Repository::parents(const std::string& commit) const {
  return commits_in(git(folder_, {"rev-parse", commit + "^@"}));
}

std::optional<std::string> Repository::fork_of(const std::string& one, const std::string& other) const {
  const Finished found = git(folder_, {"merge-base", one, other});
  return found.status == 0 ? std::optional(output_of(found)) : std::nullopt;
}

void Repository::check_out(const std::string& commit, const std::filesystem::path& folder) const {
  // git checks a commit out without the files that it lacks, and calls that a success.
  const auto lacks_files = [&] {
    return ("\n" + output_of(git(folder_, {"rev-list", "--objects", "--missing=print", "--no-walk", commit, "--"})))
               .find("\n?") != std::string::npos;
  };
  if (lacks_files()) {
    // To compare it with the empty tree, git fetches all its files at once.
    const std::string empty = output_of(git(folder_, {"hash-object", "-t", "tree", "/dev/null"}));
    const Finished fetched = git(folder_, {"diff", "--shortstat", empty, commit, "--"});
    if (lacks_files()) {
      throw UsageError(fmt::format("this partial clone lacks files of the commit {:.10}, and could not fetch them: {}",
                                   commit, without_credentials(last_words(fetched.output))));
    }
  }
  require_success(git(folder_, {"clone", "--quiet", "--shared", "--no-checkout", ".", folder}), "git clone");
  // A submodule's relative URL is resolved against that of the origin.
  if (const Finished origin = git(folder_, {"remote", "get-url", "origin"}); origin.status == 0) {
    const std::string url = output_of(origin);
    const std::string absolute = url.starts_with('.') ? (std::filesystem::path(folder_) / url).string() : url;
    require_success(git(folder, {"remote", "set-url", "--", "origin", absolute}), "git remote");
  }
  require_success(git(folder, {"checkout", "--quiet", "--detach", commit}), "git checkout");
}

}  // namespace lockstep
