#include "harness/core/judge/layer_judge.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "harness/core/judge/layer_diagnosis.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {

bool LayerJudge::flips_again(const LayerRow& row) {
  const bool rare = tally_.precision == Precision::Float32 && row.elements < tolerance::layers::kRarelyFlips;
  const std::vector<std::size_t> places = rare ? std::vector<std::size_t>{0} : row.spoilt_rows;
  std::size_t again = 0;
  for (const std::size_t place : places)
    again += ++flips_[{row.depth.key, place}] >= tolerance::layers::kMostFlips ? 1 : 0;
  return 2 * again > places.size();
}

void LayerJudge::step(std::int64_t index, LayerRows rows) {
  using enum LayerRow::State;
  ++tally_.steps;
  for (LayerRow& row : rows) {
    const Location::Depth& depth = row.depth;
    if (row.state == Flipped && flips_again(row)) row.state = Diverges;
    if (row.state == ReachesNoLoss || row.state == OtherQuantity || row.state == Flipped)
      remarks_[row.state].insert(row.layer);
    if (row.state == Unjudged || row.state == Flipped) {
      unjudged_.insert(depth.key);
      gradients_unjudged_ = gradients_unjudged_ || row.kind == Kind::Gradient;
    }
    if (row.state == Unjudged) resolutions_[depth.key] = INFINITY;
    if (row.state == Flipped)
      resolutions_[depth.key] = std::max(resolutions_[depth.key], depth.allowance + depth.error);
    if (row.state != Agrees && row.state != ReachesNoLoss) continue;

    ++tally_.tensors;
    const double error = row.state == Agrees ? depth.error : depth.reference_error;
    // An error that works against the rounding must make up for that first.
    double& resolution = resolutions_[depth.key];
    resolution = std::max(resolution, depth.allowance + error);
    tally_.allowance_used = std::max(tally_.allowance_used, error / depth.allowance);
    if (row.kind != Kind::Gradient) continue;
    tally_.resolution = std::max(tally_.resolution.value_or(0), depth.allowance * row.to_typical);
    tally_.worst_gap = std::max(tally_.worst_gap, error * row.to_typical);
  }
  find(index, diagnose_layers(rows, tally_.precision));
}

void LayerJudge::skip(std::int64_t index) {
  ++tally_.steps;
  tally_.skipped_steps.push_back(index);
}

void LayerJudge::find(std::int64_t index, std::optional<Finding> finding) {
  if (tally_.finding || !finding) return;
  finding->step = index;
  tally_.finding = std::move(finding);
}

Judgement LayerJudge::judgement() const {
  Judgement result = tally_;
  result.unjudged.assign(unjudged_.begin(), unjudged_.end());
  if (result.finding) {
    withdraw(result, Verdict::Diverged, "");
    return result;
  }
  if (!result.resolution) {
    return {.check = result.check,
            .precision = result.precision,
            .verdict = Verdict::Skipped,
            .reason = "the two sides share too few layers, as when one is compiled, fused or batched another way"};
  }
  result.verdict = Verdict::Equivalent;
  if (gradients_unjudged_) result.resolution.reset();

  std::vector<std::pair<double, std::string>> sorted;
  for (const auto& [key, resolution] : resolutions_) sorted.emplace_back(resolution, key);
  std::ranges::sort(sorted, std::greater());
  const auto others = static_cast<std::size_t>((1 - tolerance::layers::kUsual) * static_cast<double>(sorted.size()));
  result.usual_resolution = sorted[others].first;
  for (std::size_t i = 0; sorted[i].first > sorted[others].first; ++i) result.coarser.push_back(sorted[i].second);
  return result;
}

std::vector<std::string> LayerJudge::notes() const {
  std::vector<std::string> notes;
  if (done()) return notes;
  const std::map<LayerRow::State, const char*> remarks{
      {LayerRow::State::ReachesNoLoss, "differ only in values that reach no loss, such as padding"},
      {LayerRow::State::OtherQuantity,
       "hold different quantities that lead to the same results, so the code around is judged as a whole"},
      {LayerRow::State::Flipped,
       "differ in a few rows, as they do where rounding flips a decision. A defect would recur there, which more steps "
       "would show"}};
  for (const auto& [state, layers] : remarks_)
    notes.push_back(
        fmt::format("At {}, the two sides {}.", first_few({layers.begin(), layers.end()}), remarks.at(state)));
  return notes;
}

}  // namespace lockstep
