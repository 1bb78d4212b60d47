#include "harness/core/diff/unwatched.hpp"

#include <fmt/format.h>

#include "harness/core/judge/margins.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

using Sample = std::vector<double>;

double distance_between(const Sample& one, const Sample& other) {
  if (one.size() != other.size()) return INFINITY;
  double distance = 0;
  for (std::size_t i = 0; i < one.size(); ++i) distance = std::hypot(distance, one[i] - other[i]);
  return distance;
}

/// Empty unless the watched run lies further from both timed ones than those do from each other.
std::string why_other_weights(const nlohmann::json& timed, const Header& watched,
                              const std::function<nlohmann::json()>& again, CaseResult& result) {
  const std::string* text = watched.env.find("weights");
  if (text == nullptr) return "";
  const Sample own = nlohmann::json::parse(*text);
  const Sample first = timed.value("weights", Sample());
  if (first == own) return "";
  const Sample second = again().value("weights", Sample());
  const double spread = distance_between(first, second);
  if (spread > 0)
    result.notes.emplace_back("Two runs of the candidate end at other weights, so it does not repeat bit for bit.");
  const double apart = std::min(distance_between(own, first), distance_between(own, second));
  const double norm = distance_between(own, Sample(own.size()));
  if (apart <= (tolerance::kUnwatchedMargin * spread) + (tolerance::of_value(Precision::Float32) * norm)) return "";
  return fmt::format("unwatched, it comes to weights that are {} away from those that were judged",
                     as_share(apart / norm));
}

}  // namespace

void judge_unwatched(const std::vector<TimedPair>& pairs, const Header& watched,
                     const std::function<nlohmann::json()>& again, CaseResult& result) {
  const auto add = [&](const char* side, const std::string& why) {
    const Unjudged entry{Omission::Timing, fmt::format("the timed {}", side), why};
    if (std::ranges::count(result.unjudged, entry) == 0) result.unjudged.push_back(entry);
  };
  const std::string* updates = watched.env.find("updates");
  const std::string* scale = watched.env.find("loss_scale");
  for (const auto& [plain, fast] : pairs) {
    const std::int64_t plain_steps = std::ssize(plain.at("ends"));
    const std::int64_t fast_steps = std::ssize(fast.at("ends"));
    if (plain.contains("non_finite")) {
      add("reference",
          fmt::format("its weights are not finite after step {}", plain["non_finite"].get<std::int64_t>()));
    } else if (fast.contains("non_finite") && fast["non_finite"] < plain_steps) {
      withdraw(result, Verdict::Diverged, "");
      result.finding = {.step = fast["non_finite"],
                        .tensor = "param/*",
                        .phase = "in the timed run",
                        .cause = Cause::NonFinite,
                        .evidence = {"The judged steps agree. Left alone, the candidate's weights turn NaN or "
                                     "infinite, and the reference's do not."},
                        .advice = fmt::format("To find the layer, judge that step too, with --steps {}.",
                                              fast["non_finite"].get<std::int64_t>() + 1)};
      return;
    }
    // Under a loss scaler, a training of a fixed length makes fewer updates.
    const bool may_skip = scale != nullptr && std::stod(*scale) != 1;
    if ((may_skip ? fast_steps > plain_steps : fast_steps != plain_steps) ||
        (updates != nullptr && fast_steps < std::stoll(*updates))) {
      return add("candidate", fmt::format("it ends after {}, and the reference after {}", so_many(fast_steps, "update"),
                                          plain_steps));
    }
  }
  if (const std::string why = why_other_weights(pairs.front().candidate, watched, again, result); !why.empty())
    add("candidate", why);
}

}  // namespace lockstep
