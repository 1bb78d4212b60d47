#include "harness/core/judge/layer_judge.hpp"

#include <algorithm>

#include "harness/core/judge/layer_diagnosis.hpp"
#include "harness/core/judge/margins.hpp"

namespace lockstep {

bool LayerJudge::flips_again(const LayerRow& row) {
  const bool rare = tally_.precision == Precision::Float32 && row.elements < tolerance::layers::kRarelyFlips;
  const std::vector<std::size_t> places = rare ? std::vector<std::size_t>{0} : row.spoilt_rows;
  std::size_t again = 0;
  for (const std::size_t place : places)
    again += ++flips_[{row.depth.key, place}] >= tolerance::layers::kMostFlips ? 1 : 0;
  return 2 * again > places.size();
}

void LayerJudge::leave_open(const std::string& key, std::string_view why) {
  tally_.open.insert(key);
  omissions_[{Omission::Difference, key}] = why;
}

void LayerJudge::add_sharpness(const LayerRow& row, double error) {
  Sharpness& sharpness = tally_.sharpness[row.depth.key];
  // An error that works against the rounding must make up for that first.
  const double caught = row.depth.allowance + error + row.from_shipped;
  const double floor = tolerance::layers::kFloor * tolerance::layers::unit(tally_.precision);
  sharpness.in_fp8 = sharpness.in_fp8 || row.in_fp8;
  if (caught <= tolerance::kCoarse || row.in_fp8 || row.from_shipped > floor)
    return sharpness.add(caught, row.scale, row.norm);
  // A larger error would have left this tensor coarse, so none can hide in a pass.
  if (row.state == LayerRow::State::Agrees && error <= floor) return sharpness.add(floor + error, row.scale, row.norm);
  if (row.apart > floor) {
    const double scale = std::max(row.scale, row.terms);
    return sharpness.add(caught * row.scale / scale, scale, row.norm);
  }
  sharpness.add(floor, row.scale, row.norm);
  omissions_[{Omission::Noisy, row.depth.key}] =
      "the plain code rounds that coarsely too, so it was held to the reference's result in the same dtype";
}

void LayerJudge::step(std::int64_t index, LayerRows rows) {
  using enum LayerRow::State;
  ++tally_.steps;
  saw_flips_ = false;
  for (LayerRow& row : rows) {
    const Location::Depth& depth = row.depth;
    if (row.state == Flipped && flips_again(row)) row.state = Diverges;
    if (row.state == Flipped || row.state == Open) {
      saw_flips_ = true;
      gradients_open_ = gradients_open_ || row.kind == Kind::Gradient;
    }
    if (row.state == Flipped) {
      ++flipped_steps_[depth.key];
      omissions_[{Omission::Flips, depth.key}] =
          "a few rows differ, as they do where rounding flips a decision; a defect would have come back to those rows";
    } else if (row.state == Open) {
      leave_open(depth.key,
                 "that differs, but the sides share no layer near it, so a flipped decision could be the reason");
    } else if (row.state == ReachesNoLoss) {
      omissions_[{Omission::Unused, row.layer}] =
          "the sides differ there in values that reach no loss, such as padding";
    } else if (row.state == OtherQuantity) {
      omissions_[{Omission::Cuts, row.layer}] =
          "the sides hold different quantities there that lead to the same results, so the code around was judged as a "
          "whole";
    } else if (row.state == Unshared) {
      omissions_.try_emplace({Omission::Cuts, row.layer},
                             "the candidate is compiled, fused or batched another way there, so the code around was "
                             "judged as a whole");
    }
    if (row.state != Agrees && row.state != ReachesNoLoss && row.state != Flipped) continue;

    const double error = row.state == Agrees ? depth.error : depth.reference_error;
    add_sharpness(row, error);
    if (row.state == Flipped) continue;
    ++tally_.tensors;
    tally_.allowance_used = std::max(tally_.allowance_used, error / depth.allowance);
    if (row.kind != Kind::Gradient && row.kind != other_) continue;
    tally_.resolution = std::max(tally_.resolution.value_or(0), depth.allowance * row.to_typical);
    tally_.worst_gap = std::max(tally_.worst_gap, error * row.to_typical);
  }
  std::erase_if(rows, [](const LayerRow& row) { return row.state == Unshared; });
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
  if (result.finding) {
    withdraw(result, Verdict::Diverged, "");
    return result;
  }
  for (const auto& [entry, why] : omissions_) {
    const auto& [kind, what] = entry;
    if (kind == Omission::Flips || kind == Omission::Difference) result.unjudged.push_back(what);
    if (kind == Omission::Flips && flipped_steps_.at(what) + std::ssize(result.skipped_steps) == result.steps) {
      result.omissions.push_back({Omission::Difference, what,
                                  "a few rows differ in every step. Rounding that flips a decision would spare some "
                                  "steps, which more --steps would show"});
    } else {
      result.omissions.push_back({kind, what, std::string(why)});
    }
  }
  if (!result.resolution) {
    withdraw(result, Verdict::Skipped, "it could judge no gradient");
    return result;
  }
  result.verdict = Verdict::Equivalent;
  if (gradients_open_) result.resolution.reset();
  return result;
}

}  // namespace lockstep
