#include "harness/core/rules/layer_buffers.hpp"

#include <fmt/format.h>

#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/rows.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {

LayerBuffers judge_buffers(const Record& before, const LayerStep& step, Precision format) {
  using namespace tolerance::layers;
  LayerBuffers found;
  for (const auto& [key, truth] : step.truth) {
    const std::optional<Triple> triple = kind_of(key) == Kind::Buffer ? triple_of(step, key) : std::nullopt;
    if (!triple) continue;
    found.judged.insert(key);
    const LayerError sums = measure_whole({&*triple, 1});
    const double value = std::sqrt(sums.truth_squares);
    const Array* origin = before.find(key);
    const bool few = sums.elements < kFewElements;
    double change = origin != nullptr && origin->shape == truth.shape ? measure(truth, *origin).distance() : value;
    change = std::max({change, few ? value : 0, tolerance::kLeastMean * deviation_around(key, step.truth)});
    const double least =
        (kFloor * unit(format) * change) +
        (tolerance::of_value(std::max(triple->candidate.values->precision(), Precision::Float32)) * value);
    const double own = std::sqrt(sums.own_squares);
    const double error = std::sqrt(sums.candidate_squares);
    const double usual = std::max(least, margin(format, kFewElements) * own);
    if (error <= usual) continue;
    if (error <= margin(format, static_cast<double>(sums.elements)) * own) {
      found.open.insert(key);
    } else if (!found.finding) {
      const Cause cause = is_statistic(key) ? Cause::BatchStatistics : Cause::StaleState;
      const double scale = change > 0 ? change : error;
      found.finding = {.tensor = key,
                       .phase = "in the state after it",
                       .cause = cause,
                       .evidence = {fmt::format("Given the same inputs, the change of {} is off by {}. In the "
                                                "reference, run in {} too, it is off by {}.",
                                                key, as_share(error / scale), name_of(format), as_share(own / scale))},
                       .advice = std::string(advice_for(Cause::StaleState))};
    }
  }
  return found;
}

}  // namespace lockstep
