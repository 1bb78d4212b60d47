#include "harness/core/bisect/search.hpp"

#include <algorithm>
#include <set>

namespace lockstep {
namespace {

Culprit halve(const Repository& repository, const std::string& good, const std::string& bad,
              const TryCommit& try_commit) {
  Culprit culprit;
  std::vector<std::string> cleared{good};
  std::set<std::string> tried;
  for (std::string commit = bad;;) {
    tried.insert(commit);
    const Mark mark = try_commit(good, commit);
    if (mark == Mark::Good) cleared.push_back(commit);
    if (mark == Mark::Bad) culprit.commit = commit;
    culprit.untried = repository.suspects(culprit.commit.value_or(bad), cleared);
    std::erase(culprit.untried, culprit.commit.value_or(""));
    const auto next = std::ranges::find_if(culprit.untried, [&](const auto& one) { return !tried.contains(one); });
    if (next == culprit.untried.end()) return culprit;
    commit = *next;
  }
}

}  // namespace

Culprit search(const Repository& repository, const std::string& good, const std::string& bad,
               const TryCommit& try_commit) {
  Culprit culprit = halve(repository, good, bad, try_commit);
  if (!culprit.commit || !culprit.untried.empty()) return culprit;
  for (const std::string& parent : repository.parents(*culprit.commit)) {
    const std::optional<std::string> fork = repository.fork_of(good, parent);
    if (!fork || fork == good || fork == parent) continue;
    const Culprit within = search(repository, *fork, parent, try_commit);
    if (within.commit) return within;
    culprit.untried.insert(culprit.untried.end(), within.untried.begin(), within.untried.end());
  }
  return culprit;
}

}  // namespace lockstep
