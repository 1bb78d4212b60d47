#include "harness/core/diff/switches.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <iterator>
#include <sstream>

namespace lockstep {
namespace {

/// In the order in which they are tried. A narrower dtype comes last, since most mistakes of the others need one.
constexpr std::array kSwitches{"compile", "cuda-graphs", "attention", "fused-optimizer", "cudnn", "tf32", "autocast"};

std::vector<std::string> switches_in(const std::string& words) {
  std::istringstream stream(words);
  const std::set<std::string> named{std::istream_iterator<std::string>(stream), {}};
  std::vector<std::string> found;
  std::ranges::copy_if(kSwitches, std::back_inserter(found), [&](const char* each) { return named.contains(each); });
  return found;
}

/// Empty if none does.
std::string switch_that_cures(const Side& reference, Side candidate, const std::vector<std::string>& used,
                              std::int64_t step, DiffOptions options, double& seconds) {
  options.timed = options.looks_ahead = false;
  options.until = std::min(options.until, step + 1);
  options.steps = std::min(options.steps.value_or(kDefaultSteps), step + 1);
  for (const std::string& name : used) {
    candidate.switched_off = {name};
    candidate.label = "the candidate without " + name;
    const CaseResult trial = diff_trainings(reference, candidate, options);
    seconds += trial.seconds;
    if (passes(trial.verdict)) return name;
  }
  return "";
}

}  // namespace

CaseResult diff_with_itself(const Side& candidate, DiffOptions options) {
  Side reference = candidate;
  reference.label = "the reference";
  reference.switched_off.assign(kSwitches.begin(), kSwitches.end());
  options.seed = options.seed.value_or(0);
  CaseResult result = diff_trainings(reference, candidate, options);
  if (result.verdict == Verdict::Error) return result;

  const std::string* words = result.environment.find(kSwitchedOff);
  const std::vector<std::string> used = switches_in(words != nullptr ? *words : "");
  result.environment.set(kSwitchedOff, fmt::format("{}", fmt::join(used, " ")));
  if (used.empty() && passes(result.verdict)) {
    result.speed.reset();
    withdraw(result, Verdict::Inconclusive,
             fmt::format("The training uses nothing that lockstep can switch off, so it was only held to itself. The "
                         "switches are {}. For any other speed-up, give the plain command too.",
                         fmt::join(kSwitches, ", ")));
  }
  if (used.empty()) return result;
  result.notes.push_back(fmt::format("The reference is the same training without: {}.", fmt::join(used, ", ")));
  // Runs that do not start alike would not do so with any switch.
  if (!result.finding || result.finding->cause == Cause::InitialStateDiffers) return result;
  Finding& finding = *result.finding;
  finding.cured_by = switch_that_cures(reference, candidate, used, finding.step, options, result.seconds);
  finding.evidence.push_back(finding.cured_by.empty()
                                 ? "No single switch cures it."
                                 : fmt::format("With only '{}' switched off, the candidate agrees.", finding.cured_by));
  return result;
}

}  // namespace lockstep
