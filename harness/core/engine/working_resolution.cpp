#include "harness/core/engine/working_resolution.hpp"

#include "harness/core/engine/context.hpp"

namespace lockstep {

WorkingResolution working_resolution_of(const std::vector<Judgement>& checks, const Formats& formats) {
  WorkingResolution working{.precision = formats.arithmetic};
  std::map<std::string, Sharpness> finest;
  for (const Judgement& check : checks) {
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
  for (const auto& [key, sharpness] : finest) {
    working.tensors.emplace_back(key, sharpness.resolution());
    if (sharpness.cancels()) working.cancelling.push_back(key);
  }
  if (finest.empty()) working.tensors.emplace_back("grad/*", INFINITY);
  std::ranges::stable_sort(working.tensors, std::greater(), [](const auto& one) { return one.second; });
  return working;
}

}  // namespace lockstep
