#include "harness/core/engine/run_spec.hpp"

#include <fmt/format.h>

#include <filesystem>
#include <nlohmann/json.hpp>

namespace lockstep {

std::string Run::folder() const {
  std::filesystem::path path;
  if (eager) path /= "eager";
  if (float64) path /= "float64";
  if (variation.lowered) path /= "lowered";
  if (variation.emulated) path /= "emulated";
  if (variation.fp8) path /= "fp8";
  if (cuts) path /= "cuts";
  if (variation.reach > 0) path /= "near";
  if (variation.rounded) path /= "rounded";
  if (variation.probe > 0) path /= fmt::format("probe-{}", variation.probe);
  if (repeat > 0) path /= fmt::format("repeat-{}", repeat);
  return path;
}

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE_WITH_DEFAULT(Variation, probe, jitter, lowered, loss_scale, rounded, reach, emulated,
                                                fp8)  // NOLINT: the macro's own code

void to_json(nlohmann::json& json, const Run& run) {
  json = {{"float64", run.float64},
          {"repeat", run.repeat},
          {"cuts", run.cuts},
          {"eager", run.eager},
          {"variation", run.variation}};
}

void from_json(const nlohmann::json& json, Run& run) {
  run = {.float64 = json.at("float64"),
         .repeat = json.at("repeat"),
         .cuts = json.at("cuts"),
         .eager = json.at("eager"),
         .variation = json.at("variation")};
}

void to_json(nlohmann::json& json, const RunSpec& spec) {
  json = {{"seed", spec.seed},
          {"steps", spec.steps},
          {"size", spec.size},
          {"device", spec.device},
          {"data", spec.data},
          {"fault", spec.fault},
          {"plant_overflow", spec.plant_overflow},
          {"all_float64", spec.all_float64}};
  if (spec.batch) json["batch"] = *spec.batch;
  if (spec.replicas) json["replicas"] = *spec.replicas;
  if (spec.members) json["members"] = *spec.members;
  if (!spec.follow.empty()) json.update({{"follow", spec.follow}, {"variation", spec.variation}});
  if (!spec.operator_log.empty()) json["operator_log"] = spec.operator_log;
}

void from_json(const nlohmann::json& json, RunSpec& spec) {
  const auto count = [&](const char* name, std::int64_t most) -> std::optional<std::int64_t> {
    if (!json.contains(name)) return std::nullopt;
    const std::int64_t value = json[name];
    if (value < 1 || value > most)
      throw std::runtime_error(fmt::format("its '{}' is {}; it must be 1 to {}", name, value, most));
    return value;
  };
  spec = {.seed = json.at("seed"),
          .steps = count("steps", kMostSteps).value_or(kDefaultSteps),
          .batch = count("batch", kLargestBatch),
          .replicas = count("replicas", kMostReplicas),
          .members = count("members", kMostMembers),
          .size = json.at("size"),
          .device = json.at("device"),
          .data = json.at("data"),
          .fault = json.at("fault"),
          .plant_overflow = json.at("plant_overflow"),
          .all_float64 = json.at("all_float64"),
          .follow = json.value("follow", ""),
          .variation = json.value("variation", Variation()),
          .operator_log = json.value("operator_log", "")};
}

}  // namespace lockstep
