#include "harness/core/engine/working_resolution.hpp"

#include "harness/core/engine/context.hpp"

namespace lockstep {
namespace {

void list_tensors(WorkingResolution& working) {
  working.tensors.clear();
  working.cancelling.clear();
  working.in_fp8.clear();
  for (const auto& [key, sharpness] : working.sharpness) {
    if (sharpness.in_fp8 && sharpness.of_scale <= tolerance::layers::kCoarseForFp8) {
      working.in_fp8.push_back(key);
      working.fp8_error = std::max(working.fp8_error, sharpness.of_scale);
      continue;
    }
    working.tensors.emplace_back(key, sharpness.resolution());
    if (sharpness.cancels()) working.cancelling.push_back(key);
  }
  std::ranges::stable_sort(working.tensors, std::greater(), [](const auto& one) { return one.second; });
}

}  // namespace

WorkingResolution working_resolution_of(const std::vector<Judgement>& checks, const Formats& formats) {
  WorkingResolution working{.precision = formats.arithmetic};
  std::map<std::string, Sharpness>& finest = working.sharpness;
  // Over a whole pass, FP8 excuses any difference.
  const auto has_fp8 = [](const Judgement& check) {
    return std::ranges::any_of(check.sharpness, [](const auto& item) { return item.second.in_fp8; });
  };
  const bool only_layers = std::ranges::any_of(checks, has_fp8);
  for (const Judgement& check : checks) {
    if (only_layers && check.check != kLayersCheck) continue;
    if (check.check == kLogicCheck || check.sharpness.empty() || !(passes(check.verdict) || check.only_open)) continue;
    working.precision = std::max(working.precision, check.precision);
    // Nothing can hide in equal bits.
    if (check.verdict == Verdict::Identical && check.check != kBackwardCheck) return {.precision = working.precision};
    for (const auto& [key, sharpness] : check.sharpness) {
      Sharpness& known = finest.try_emplace(key, sharpness).first->second;
      if (sharpness.rank() < known.rank()) known = sharpness;
      working.by_layers = working.by_layers || kind_of(key) == Kind::Cut;
    }
  }
  if (finest.empty()) finest["grad/*"].of_scale = INFINITY;
  list_tensors(working);
  return working;
}

void add_later_resolution(const WorkingResolution& later, WorkingResolution& working) {
  for (const auto& [key, sharpness] : later.sharpness) working.sharpness[key].add(sharpness);
  working.precision = std::max(working.precision, later.precision);
  working.by_layers = working.by_layers || later.by_layers;
  list_tensors(working);
}

}  // namespace lockstep
