#include "harness/core/bisect/search.hpp"

#include <algorithm>
#include <set>

namespace lockstep {

Culprit search(const Repository& repository, const std::string& good, const std::string& bad,
               const std::function<Mark(const std::string&)>& try_commit) {
  Culprit culprit;
  std::vector<std::string> cleared{good};
  std::set<std::string> tried;
  for (std::string commit = bad;;) {
    tried.insert(commit);
    const Mark mark = try_commit(commit);
    if (mark == Mark::Good) cleared.push_back(commit);
    if (mark == Mark::Bad) culprit.commit = commit;
    culprit.untried = repository.suspects(culprit.commit.value_or(bad), cleared);
    std::erase(culprit.untried, culprit.commit.value_or(""));
    const auto next = std::ranges::find_if(culprit.untried, [&](const auto& one) { return !tried.contains(one); });
    if (next == culprit.untried.end()) return culprit;
    commit = *next;
  }
}

}  // namespace lockstep
