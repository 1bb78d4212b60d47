#include "harness/core/diff/reruns.hpp"

#include <nlohmann/json.hpp>

namespace lockstep {

Producer reruns_of(StoredSource* leader, std::function<bool(const Run&)> wanted) {
  const auto offers = [leader, wanted = std::move(wanted)](const Run& run) {
    return wanted(run) && run.repeat == 0 && (run.cuts || !run.variation.lowered) &&
           (leader != nullptr ? leader->offers(run.leader()) : run.variation.probe == 0);
  };
  const auto leader_of = [leader](StoredSource& own, const Run& run) -> const Trace* {
    if (!follows_another(run, leader == nullptr)) return nullptr;
    return (leader != nullptr ? *leader : own).trace_of(run.leader());
  };
  return {.offers = offers, .leader_of = leader_of};
}

nlohmann::json places_of(const Run& run, const Run& followed, bool leads, const Homes& homes) {
  nlohmann::json places{{"trace", (leads ? homes.leader : homes.follower) / run.folder()}};
  if (follows_another(run, leads)) {
    places["follow"] = homes.leader / followed.folder();
    if (leads) places["peer"] = homes.follower / followed.folder();
  } else if (!run.folder().empty()) {
    places["twin"] = homes.leader;
  }
  return places;
}

std::string purpose_of(const Run& run) {
  std::string words = run.cuts ? ", layer by layer" : "";
  if (run.eager) words += ", for the eager twin";
  if (run.float64) words += ", in float64";
  if (run.variation.lowered) words += ", in the candidate's format";
  if (run.variation.emulated) words += ", rounded as the candidate's format would";
  if (run.variation.fp8) words += ", with its products rounded to FP8";
  if (run.variation.reach > 0) words += ", again";
  if (run.variation.probe > 0) words += ", with other rounding";
  if (run.variation.rounded) words += ", with what it rounded early moved";
  return words;
}

}  // namespace lockstep
