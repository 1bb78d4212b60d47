#include "harness/core/engine/later_steps.hpp"

#include <fmt/format.h>

#include <algorithm>

#include "harness/core/engine/working_resolution.hpp"

namespace lockstep {
namespace {

template <class Item>
void add_new(const std::vector<Item>& items, std::vector<Item>& all) {
  for (const Item& item : items) {
    if (std::ranges::count(all, item) == 0) all.push_back(item);
  }
}

void add_tallies(const Judgement& later, std::vector<Judgement>& checks) {
  const auto own = std::ranges::find(checks, later.check, &Judgement::check);
  if (own == checks.end()) return checks.push_back(later);
  if (own->verdict == Verdict::Identical && later.verdict != Verdict::Identical) own->verdict = Verdict::Equivalent;
  own->steps += later.steps;
  own->tensors += later.tensors;
  own->worst_gap = std::max(own->worst_gap, later.worst_gap);
  own->allowance_used = std::max(own->allowance_used, later.allowance_used);
  if (own->resolution && later.resolution) own->resolution = std::max(*own->resolution, *later.resolution);
  add_new(later.skipped_steps, own->skipped_steps);
}

}  // namespace

void add_later_steps(CaseResult later, CaseResult& result) {
  const std::int64_t from = later.judged.steps.empty() ? 0 : later.judged.steps.front();
  add_new(later.judged.steps, result.judged.steps);
  std::ranges::sort(result.judged.steps);
  for (Unjudged& entry : later.unjudged) {
    if (entry.kind != Omission::Updates) continue;
    entry = {Omission::Noisy, entry.what, "at some later steps, the updates are too small to stand out from rounding"};
  }
  add_new(later.unjudged, result.unjudged);
  add_new(later.notes, result.notes);
  if (result.judged.average.empty()) result.judged.average = later.judged.average;
  if (!passes(later.verdict)) {
    withdraw(result, later.verdict, later.finding ? "" : fmt::format("From step {} on: {}", from, later.reason));
    result.finding = std::move(later.finding);
    result.checks = std::move(later.checks);
    return;
  }
  if (result.verdict == Verdict::Identical) result.verdict = later.verdict;
  add_later_resolution(later.working.value(), result.working.value());
  std::erase_if(result.unjudged, [&](const Unjudged& entry) {
    return entry.kind == Omission::Cancels && std::ranges::count(result.working->cancelling, entry.what) == 0;
  });
  for (const Judgement& check : later.checks) add_tallies(check, result.checks);
}

}  // namespace lockstep
