#include "harness/core/judge/heat_map.hpp"

#include <algorithm>
#include <map>

namespace lockstep {

void HeatMapper::add(std::int64_t step, Comparisons rows) {
  kept_.emplace_back(step, std::make_shared<const Comparisons>(std::move(rows)));
  while (kept_.front().first + kSteps <= step) kept_.pop_front();
}

HeatMap HeatMapper::map(const std::string& first) const {
  HeatMap made;
  std::map<Kind, Named<std::size_t>> kinds;  // the keys, and their places in `all`
  std::vector<HeatMap::Tensor> all;
  for (const auto& [step, rows] : kept_) {
    if (made.steps.empty() || made.steps.back() != step) made.steps.push_back(step);
    for (const Comparison& row : *rows) {
      if (kinds[row.kind].find(row.key) == nullptr) {
        kinds[row.kind].set(row.key, all.size());
        all.push_back({.key = row.key});
      }
      auto& cells = all[kinds[row.kind][row.key]].cells;
      cells.resize(made.steps.size());
      if (cells.back() && cells.back()->parts) continue;
      // What is missing or not finite has no error to measure, and is as far off as can be.
      cells.back() = {.gap = row.standing > Standing::Differs ? std::max(1.0, row.relative) : row.relative,
                      .parts = row.diverges()};
    }
  }

  const std::size_t stride = (all.size() / kMostTensors) + 1;
  for (const auto& [kind, keys] : kinds) {
    for (std::size_t seen = 0; const auto& [key, place] : keys) {
      if (seen++ % stride != 0 && key != first) continue;
      made.tensors.push_back(std::move(all[place]));
      made.tensors.back().cells.resize(made.steps.size());
    }
  }
  made.left_out = all.size() - made.tensors.size();
  return made;
}

}  // namespace lockstep
