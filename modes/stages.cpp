#include "modes/stages.hpp"

#include <limits>

namespace lockstep {
namespace {

/// One that the trials left idle, as they may an expert, goes with the one whose name begins most like its own.
Named<std::set<std::size_t>> with_the_idle_ones(const Named<std::set<std::size_t>>& users) {
  Named<std::set<std::size_t>> all = users;
  for (const auto& [name, own] : users) {
    if (!own.empty()) continue;
    std::ptrdiff_t longest = -1;
    for (const auto& [other, theirs] : users) {
      const std::ptrdiff_t shared = std::ranges::mismatch(name, other).in1 - name.begin();
      if (theirs.empty() || shared <= longest) continue;
      longest = shared;
      all.set(name, theirs);
    }
  }
  return all;
}

}  // namespace

std::optional<Stages> Stages::of(const Model& model, const Segments& segments, std::int64_t count) {
  const Named<std::set<std::size_t>> users = with_the_idle_ones(segments.users);
  const std::size_t end = segments.clean.size() + 1;
  std::vector<std::int64_t> weights(end);
  for (const auto& [name, parameter] : model.parameters) {
    for (const std::size_t segment : users[name]) weights[segment] += parameter.numel();
  }

  // For each number of segments, the best way found to divide them into as many stages as have been placed.
  struct Division {
    std::int64_t largest = std::numeric_limits<std::int64_t>::max();
    std::vector<std::size_t> boundaries;
  };
  std::vector<Division> best(end + 1);
  best.front().largest = 0;
  for (std::int64_t stage = 0; stage < count; ++stage) {
    std::vector<Division> next(end + 1);
    for (std::size_t first = 0; first < end; ++first) {
      std::int64_t own = 0;
      for (std::size_t last = first; last < end; ++last) {
        own += weights[last];
        const std::int64_t largest = std::max(best[first].largest, own);
        if (own == 0 || (last + 1 < end && !segments.clean[last]) || largest >= next[last + 1].largest) continue;
        next[last + 1] = {.largest = largest, .boundaries = best[first].boundaries};
        next[last + 1].boundaries.push_back(last);
      }
    }
    best = std::move(next);
  }
  if (best.back().boundaries.empty()) return std::nullopt;

  Stages stages{.boundaries = best.back().boundaries};
  stages.boundaries.pop_back();
  stages.holders = users.map([&](const std::set<std::size_t>& own) {
    std::set<int> holders;
    for (const std::size_t segment : own)
      holders.insert(
          static_cast<int>(std::ranges::lower_bound(stages.boundaries, segment) - stages.boundaries.begin()));
    return std::vector(holders.begin(), holders.end());
  });
  return stages;
}

}  // namespace lockstep
