#include "harness/core/rules/other_quantities.hpp"

#include <algorithm>

#include "harness/core/judge/margins.hpp"
#include "harness/core/trace/cut.hpp"

namespace lockstep {

LayerRows without_other_quantities(const LayerRows& trusting, const LayerRows& doubting) {
  std::unordered_map<std::string, const LayerRow*> second;
  for (const LayerRow& row : doubting) {
    if (row.state != LayerRow::State::Unshared) second[row.depth.key] = &row;
  }
  const auto still_diverges = [&](const LayerRow& row) {
    return !second.contains(row.depth.key) || second[row.depth.key]->diverges();
  };

  // Another quantity leaves the outputs and the parameters' gradients as they should be, and a defect does not.
  const auto is_wrong_result = [](const LayerRow& row) {
    return row.kind != Kind::Cut && (row.diverges() || row.state == LayerRow::State::Open);
  };
  const bool explained = std::ranges::none_of(doubting, is_wrong_result);

  LayerRows rows = trusting;
  int since_mended = tolerance::layers::kMendsWithin + 1;
  for (std::size_t place = rows.size(); place-- > 0;) {
    LayerRow& row = rows[place];
    if (row.state == LayerRow::State::Unshared) continue;
    if (place + 1 < rows.size() && rows[place + 1].backward != row.backward)
      since_mended = tolerance::layers::kMendsWithin + 1;
    if (!still_diverges(row)) {
      since_mended = row.diverges() ? 0 : since_mended + 1;
      if (row.diverges() || explained) row = *second[row.depth.key];
    } else if (row.kind == Kind::Cut && since_mended <= tolerance::layers::kMendsWithin) {
      row.state = LayerRow::State::OtherQuantity;
    }
  }
  // A value and its gradient stand for the same thing.
  const auto value_of = [](const LayerRow& row) {
    return row.depth.key.substr(0, row.backward ? row.depth.key.rfind(cut::kGradient) : std::string::npos);
  };
  std::set<std::string> others;
  for (const LayerRow& row : rows) {
    if (row.state == LayerRow::State::OtherQuantity && explained) others.insert(value_of(row));
  }
  for (LayerRow& row : rows) {
    if (row.kind == Kind::Cut && others.contains(value_of(row))) row.state = LayerRow::State::OtherQuantity;
  }
  for (LayerRow& row : rows) {
    if (explained && row.diverges() && row.kind == Kind::Cut && !row.backward &&
        row.depth.error > tolerance::layers::kUnusedError &&
        !second.contains(row.depth.key + std::string(cut::kGradient)))
      row.state = LayerRow::State::ReachesNoLoss;
  }
  return explained || std::ranges::any_of(rows, &LayerRow::diverges) ? rows : trusting;
}

}  // namespace lockstep
