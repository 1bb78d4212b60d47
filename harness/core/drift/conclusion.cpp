#include "harness/core/drift/conclusion.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/core/judge/margins.hpp"

namespace lockstep {
namespace {

std::string how_to_settle(const Headers& pair, Precision precision) {
  std::vector<std::string> ways;
  if (!pair.follows())
    ways.emplace_back(
        "record the plain run from Python with follow= set to the fast run's trace, so that it takes that run's "
        "state and dropout before each step");
  if (precision != Precision::Float64) ways.emplace_back("record both runs in float64, with nothing narrowing it");
  if (precision > Precision::Float32) ways.back() += ", or else both under the same autocast";
  if (ways.empty())
    return "To settle it, try a larger batch or other data: few samples in a batch norm and tied maxima magnify "
           "rounding.";
  return fmt::format("To settle it, {}.", fmt::join(ways, ", and "));
}

void add_notes(const Headers& pair, bool strict, CaseResult& result) {
  if (pair.declares(declared::kAdoptedBatchNorm) && strict && passes(result.verdict)) {
    withdraw(
        result, Verdict::Inconclusive,
        "The plain run normalised each of the fast run's pieces alone, which --strict does not allow. Record it with "
        "strict=True.");
  } else if (pair.declares(declared::kAdoptedBatchNorm)) {
    if (result.verdict == Verdict::Identical) result.verdict = Verdict::Equivalent;
    result.notes.emplace_back(
        "Declared difference: batch norm sees each replica's or micro-batch's samples alone, and the plain run did "
        "the same.");
  }
  if (pair.reference.steps != pair.candidate.steps) {
    result.notes.push_back(fmt::format("The traces have {} and {} steps, of which the first {} were compared.",
                                       pair.reference.steps, pair.candidate.steps, pair.steps()));
  }
  std::vector<std::string> left_out;
  for (const Kind kind : Header().records) {
    const int sides = (pair.reference.records.contains(kind) ? 1 : 0) + (pair.candidate.records.contains(kind) ? 1 : 0);
    if (sides == 1 || (sides == 0 && kind != Kind::Ema)) left_out.emplace_back(name_of(kind));
  }
  for (const Header& header : {pair.reference, pair.candidate}) {
    for (const std::string& key : header.omitted) {
      if (std::ranges::count(left_out, key) == 0) left_out.push_back(key);
    }
    if (!header.only.empty())
      left_out.push_back(fmt::format("whatever does not match {}", fmt::join(header.only, " or ")));
  }
  if (!left_out.empty())
    result.notes.push_back(fmt::format("Not in both traces, and so not compared: {}.", fmt::join(left_out, ", ")));
}

}  // namespace

CaseResult result_of_traces(const Headers& pair, Judgement check, double hidden, const std::string& excuse,
                            bool strict) {
  if (check.verdict == Verdict::Equivalent && hidden > tolerance::stored::kMostHidden) {
    withdraw(check, Verdict::Inconclusive,
             fmt::format(
                 "The rounding of the parameters could hide {:.0f}% of their updates. A higher rate would show them.",
                 100 * hidden));
  }
  if (check.resolution) check.resolution = std::max(*check.resolution, hidden);
  CaseResult result{
      .verdict = check.verdict, .resolution = check.resolution, .finding = check.finding, .checks = {check}};
  if (check.verdict == Verdict::Inconclusive) {
    result.reason = check.reason + (excuse.empty() ? "" : " " + excuse);
    if (excuse.empty() || !pair.follows()) result.reason += "\n" + how_to_settle(pair, check.precision);
  }
  add_notes(pair, strict, result);
  return result;
}

}  // namespace lockstep
