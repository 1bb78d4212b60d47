#include "harness/core/rules/trace_pair.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/core/judge/comparison.hpp"

namespace lockstep {

Record draws_of(const Record& record) {
  return only(record, [](const std::string& key) { return key.starts_with("draw/"); });
}

std::string TracePair::why_forward_may_differ(const Record& of_reference, const Record& of_candidate) const {
  if (one_has_fp8()) return "One run has products in FP8, which only diff can judge, layer by layer.";
  return why_a_layer_may_differ(of_reference, of_candidate);
}

std::string TracePair::why_a_layer_may_differ(const Record& of_reference, const Record& of_candidate) const {
  if (one_has_fp8() && reference.declares.contains(declared::kFp8)) return "Only the reference has products in FP8.";
  const Comparisons draws = compare_states(draws_of(of_reference), draws_of(of_candidate), 0);
  if ((declares(declared::kOwnNoise) || std::ranges::any_of(draws, &Comparison::diverges)) &&
      !declares(declared::kReplayedNoise)) {
    return follows() ? "The two runs drew random numbers that could not be replayed. Seed both alike and split their "
                       "batches alike, or switch that noise off."
                     : "The two runs drew their own random numbers in the forward pass.";
  }
  if (declares(declared::kAmbiguousRows)) {
    return "Some samples have equal inputs, so the follower could not tell whose dropout or batch norm to give them. "
           "Use batches without such twins.";
  }
  if (declares(declared::kLocalBatchNorm) && !declares(declared::kAdoptedBatchNorm) && !strict) {
    return fmt::format(
        "Batch norm saw each replica's or micro-batch's samples alone in one run, and not so in the other.{}",
        follows() ? " The run that does not split its batch must be the one that follows." : "");
  }
  return "";
}

void TracePair::excuse_shared_drift(const Record& of_reference, const Record& of_candidate, Comparisons& rows) const {
  const auto drifts = [](const Record& record) {
    return std::ranges::any_of(record, [](const auto& item) {
      return kind_of(item.first) == Kind::Replica && kind_of(Key::parse(item.first).name) == Kind::Parameter;
    });
  };
  if (declares(declared::kRerun) && drifts(of_reference) && drifts(of_candidate))
    std::erase_if(rows, [](const Comparison& row) { return row.kind == Kind::Replica; });
}

std::string TracePair::how_to_settle(Precision precision) const {
  if (declares(declared::kRerun)) return "";  // all that could be recorded has been
  std::vector<std::string> ways;
  if (!follows())
    ways.emplace_back(
        "record the plain run from Python with follow= set to the fast run's trace, so that it takes that run's "
        "state and dropout before each step");
  if (precision != Precision::Float64) ways.emplace_back("record both runs in float64, with nothing narrowing it");
  if (precision > Precision::Float32 && reference.precision != candidate.precision)
    ways.back() += ", or else both under the same autocast";
  if (ways.empty())
    return "To settle it, try a larger batch or other data: few samples in a batch norm and tied maxima magnify "
           "rounding.";
  return fmt::format("To settle it, {}.", fmt::join(ways, ", and "));
}

}  // namespace lockstep
