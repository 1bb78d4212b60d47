#include "harness/core/engine/early_rounding.hpp"

#include "harness/core/judge/margins.hpp"

namespace lockstep {

Distances early_rounding(CheckContext& context, std::int64_t index) {
  const Run wide{.float64 = true};
  const Run moved{.float64 = true, .variation = {.jitter = tolerance::jitter(Precision::Float64), .rounded = true}};
  const Header& follower = context.reference->trace_of(wide)->header();
  Distances distances;
  for (const auto& [side, sign] :
       {std::pair{context.reference, declared::kRoundedEarly}, {context.candidate, declared::kLeaderRoundedEarly}}) {
    // An optimizer that runs passes of its own magnifies even the rounding of float64.
    if (!(follower.declares.contains(sign) || follower.declares.contains(declared::kPassesInUpdate)) ||
        !side->offers(moved))
      continue;
    const auto results_of = [&](const Run& run) {
      TraceStep step = side->trace_of(run)->read(index);
      step.taken.merge(step.evaluation);
      return step.taken;
    };
    const Record probed = results_of(moved);
    for (const auto& [key, array] : results_of(wide)) {
      const Array* other = probed.find(key);
      if (other != nullptr && other->shape == array.shape) distances[key] += measure(array, *other).distance();
    }
  }
  return distances;
}

}  // namespace lockstep
