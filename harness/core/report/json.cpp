#include "harness/core/report/json.hpp"

#include <cmath>
#include <nlohmann/json.hpp>

#include "harness/core/judge/margins.hpp"
#include "harness/core/trace/json_text.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::ordered_json;

Json number(double value) {
  if (std::isfinite(value)) return value;
  if (std::isnan(value)) return "nan";
  return value > 0 ? "inf" : "-inf";
}

Json of_depth(const Location::Depth& depth) {
  return {{"key", depth.key},
          {"error", number(depth.error)},
          {"reference_error", number(depth.reference_error)},
          {"allowance", number(depth.allowance)}};
}

void add_location(Json& first, const Location& location) {
  first["layer"] = location.layer;
  if (!location.line.empty()) first["line"] = location.line;
  first["pass"] = location.backward ? "backward" : "forward";
  first["cut"] = of_depth(location.first);
  first["worst_element"] = {{"index", location.worst.index},
                            {"value", number(location.worst.value)},
                            {"expected", number(location.worst.expected)}};
}

/// What a case and a check have in common.
template <class Outcome>
void add_outcome(Json& json, const Outcome& outcome) {
  json["verdict"] = name_of(outcome.verdict);
  if (outcome.resolution) json["resolution"] = number(*outcome.resolution);
  if (!outcome.reason.empty()) json["reason"] = outcome.reason;
  if (!outcome.finding) return;
  const Finding& finding = *outcome.finding;
  json["first"] = {{"step", finding.step}, {"tensor", finding.tensor}};
  if (const auto& input = finding.input)
    json["first"]["input"] = {{"words", input->words}, {"place", input->place}, {"draw", input->draw}};
  if (finding.location) add_location(json["first"], *finding.location);
  json["cause"] = {{"id", id_of(finding.cause)},
                   {"phase", finding.phase},
                   {"evidence", finding.evidence},
                   {"advice", finding.advice}};
  if (finding.factor) json["cause"]["factor"] = number(*finding.factor);
  if (!finding.saved.empty()) json["cause"]["saved_call"] = finding.saved;
  if (!finding.cured_by.empty()) json["cause"]["switch"] = finding.cured_by;
}

Json of_check(const Judgement& check) {
  Json json{{"name", check.check}, {"precision", name_of(check.precision)}};
  add_outcome(json, check);
  json["steps"] = check.steps;
  json["tensors"] = check.tensors;
  json["worst_gap"] = number(check.worst_gap);
  json["allowance_used"] = number(check.allowance_used);
  json["not_judged"] = check.unjudged;
  if (!check.skipped_steps.empty()) json["skipped_steps"] = check.skipped_steps;
  return json;
}

Json of_settings(const Settings& settings) {
  Json json{{"seed", settings.seed},       {"steps", settings.steps},       {"batch", settings.batch},
            {"members", settings.members}, {"replicas", settings.replicas}, {"own_devices", settings.own_devices},
            {"size", settings.size},       {"device", settings.device},     {"data", settings.data}};
  if (!settings.backend.empty()) json["backend"] = settings.backend;
  return json;
}

Json quartiles(const Spread& spread) { return Json::array({number(spread.low), number(spread.high)}); }

Json of_speed(const Speed& speed) {
  Json json{{"samples_per_second", number(speed.samples_per_second.median)},
            {"samples_per_second_quartiles", quartiles(speed.samples_per_second)},
            {"speedup", number(speed.speedup.median)},
            {"speedup_quartiles", quartiles(speed.speedup)},
            {"repetitions", speed.repetitions},
            {"peak_bytes", speed.peak_bytes},
            {"series", speed.series},
            {"members", speed.members},
            {"replicas", speed.replicas}};
  if (speed.deterministic_ratio) json["deterministic_ratio"] = number(*speed.deterministic_ratio);
  for (std::size_t place = 0; place < speed.passes.size(); ++place) {
    const Speed::Pass& pass = speed.passes[place];
    json[place == 0 ? "forward" : "backward"] = {{"seconds", number(pass.seconds.median)},
                                                 {"seconds_quartiles", quartiles(pass.seconds)},
                                                 {"reference_seconds", number(pass.reference_seconds.median)},
                                                 {"reference_seconds_quartiles", quartiles(pass.reference_seconds)}};
  }
  if (speed.held_bytes) json["held_bytes"] = *speed.held_bytes;
  if (speed.reference_peak_bytes) json["reference_peak_bytes"] = *speed.reference_peak_bytes;
  return json;
}

Json of_map(const HeatMap& map) {
  Json json{{"steps", map.steps}, {"tensors", Json::array()}, {"left_out", map.left_out}};
  for (const HeatMap::Tensor& tensor : map.tensors) {
    Json entry{{"key", tensor.key}};
    for (const std::optional<HeatMap::Cell>& cell : tensor.cells) {
      entry["gaps"].push_back(cell ? number(cell->gap) : Json());
      entry["parts"].push_back(cell && cell->parts);
    }
    json["tensors"].push_back(entry);
  }
  return json;
}

Json numbers(const std::vector<double>& values) {
  Json json = Json::array();
  for (const double value : values) json.push_back(number(value));
  return json;
}

Json of_learning(const Learning& learning) {
  const auto side = [](const Learning::Side& one) {
    return Json{{"stalls", one.stalls}, {"final_loss", number(one.final_loss)}};
  };
  Json json{{"answer", name_of(learning.answer)},    {"explanation", learning.explanation},
            {"p_value", learning.p_value},           {"candidate", side(learning.candidate)},
            {"reference", side(learning.reference)}, {"control", side(learning.control)}};
  for (const Curves& run : learning.runs) {
    json["curves"].push_back({{"seed", run.seed},
                              {"candidate", numbers(run.candidate)},
                              {"reference", numbers(run.reference)},
                              {"control", numbers(run.control)}});
  }
  return json;
}

/// The value of an enumeration, up to `last`, that has this name.
template <class Enum>
Enum named(const nlohmann::json& name, Enum last, std::string_view (*spell)(Enum)) {
  for (int value = 0; value <= static_cast<int>(last); ++value) {
    if (spell(static_cast<Enum>(value)) == name.get<std::string>()) return static_cast<Enum>(value);
  }
  throw std::runtime_error(name.dump() + " is not a known name");
}

template <class Outcome>
void read_outcome(const nlohmann::json& json, Outcome& outcome) {
  outcome.verdict = named(json.at("verdict"), Verdict::Error, name_of);
  if (json.contains("resolution")) outcome.resolution = number_in(json["resolution"]);
  outcome.reason = json.value("reason", "");
  if (!json.contains("first")) return;
  const nlohmann::json& cause = json.at("cause");
  outcome.finding = {.step = json["first"].at("step"),
                     .tensor = json["first"].at("tensor"),
                     .phase = cause.value("phase", ""),
                     .cause = named(cause.at("id"), Cause::Unknown, id_of),
                     .evidence = cause.value("evidence", std::vector<std::string>()),
                     .advice = cause.value("advice", ""),
                     .saved = cause.value("saved_call", ""),
                     .cured_by = cause.value("switch", "")};
  if (cause.contains("factor")) outcome.finding->factor = number_in(cause["factor"]);
}

Json of_upgrade(const Upgrade& upgrade) {
  Json json;
  for (const auto& [name, side] : {std::pair{"from", upgrade.from}, {"to", upgrade.to}}) {
    json[name]["version"] = side.version;
    if (!side.samples_per_second) continue;
    json[name]["samples_per_second"] = number(side.samples_per_second->median);
    json[name]["samples_per_second_quartiles"] = quartiles(*side.samples_per_second);
  }
  if (upgrade.speedup) {
    json["speedup"] = number(upgrade.speedup->median);
    json["speedup_quartiles"] = quartiles(*upgrade.speedup);
    json["repetitions"] = upgrade.repetitions;
  }
  if (!upgrade.first_operator.empty()) json["operator"] = upgrade.first_operator;
  return json;
}

Json of_case(const CaseResult& result) {
  Json json{{"name", result.name}};
  if (!result.fault.empty()) json["fault"] = result.fault;
  add_outcome(json, result);
  if (const auto& working = result.working; working && passes(result.verdict)) {
    json["working_resolution"] = number(working->error);
    json["working_precision"] = name_of(working->precision);
    if (!working->in_fp8.empty()) json["fp8_resolution"] = number(working->fp8_error);
    json["coarse"] = working->error > tolerance::kCoarse || !working->coarser.empty();
    json["coarser_tensors"] = working->coarser;
  }
  json["judged_steps"] = result.judged.steps;
  if (result.judged.checked > 0) json["checked_steps"] = result.judged.checked;
  if (const Judged& judged = result.judged; judged.parameters > 0) {
    json["judged"] = {{"parameters", judged.parameters},
                      {"ema", judged.average.empty() ? Json() : Json(judged.average)},
                      {"training", judged.training.empty() ? Json() : Json(judged.training)}};
  }
  if (result.judged.examples > 0)
    json["judged"] = {{"examples", result.judged.examples}, {"derived_inputs", result.judged.derived}};
  json["unjudged"] = Json::array();
  for (const Unjudged& entry : result.unjudged)
    json["unjudged"].push_back({{"kind", name_of(entry.kind)}, {"what", entry.what}, {"why", entry.why}});
  if (const auto& expected = result.expectation) json["expected"] = {{"what", expected->what}, {"met", expected->met}};
  if (result.speed) json["speed"] = of_speed(*result.speed);
  for (const Speed& point : result.scaling) json["scaling"].push_back(of_speed(point));
  if (const auto& departure = result.departure) {
    json["contract"] = {{"what", departure->what},
                        {"gradient_difference", number(departure->gradient)},
                        {"loss_difference", number(departure->loss)}};
  }
  if (result.settings) json["settings"] = of_settings(*result.settings);
  json["checks"] = Json::array();
  for (const Judgement& check : result.checks) json["checks"].push_back(of_check(check));
  if (result.learning) json["learning"] = of_learning(*result.learning);
  if (result.upgrade) json["upgrade"] = of_upgrade(*result.upgrade);
  if (result.finding && !result.finding->map.steps.empty()) json["map"] = of_map(result.finding->map);
  if (result.finding && result.finding->location) {
    for (const Location::Depth& depth : result.finding->location->depths) json["depths"].push_back(of_depth(depth));
  }
  const bool is_long = !result.judged.losses.reference.empty();
  if (const Losses& losses = is_long || result.checks.empty() ? result.judged.losses : result.checks.front().losses;
      !losses.reference.empty()) {
    json["losses"] = {{"reference", numbers(losses.reference)}, {"candidate", numbers(losses.candidate)}};
    if (is_long) json["losses"]["every"] = result.judged.steps_a_loss;
  }
  json["notes"] = result.notes;
  if (!result.warnings.empty()) json["warnings"] = result.warnings;
  json["replay"] = result.replay;
  json["seconds"] = {{"total", result.seconds}, {"copying_and_comparing", result.overhead_seconds}};
  return json;
}

Json of_needs(const Listing::Needs& needs) {
  return {{"gpu", needs.gpu}, {"replicas", needs.replicas}, {"ranks", needs.ranks}};
}

}  // namespace

double number_in(const nlohmann::json& json) {
  return json.is_string() ? std::stod(json.get<std::string>()) : json.get<double>();
}

std::vector<Unjudged> unjudged_in(const nlohmann::json& one) {
  std::vector<Unjudged> entries;
  for (const nlohmann::json& entry : one.value("unjudged", nlohmann::json::array()))
    entries.push_back({named(entry.at("kind"), Omission::InitialState, name_of), entry.at("what"), entry.at("why")});
  return entries;
}

void to_json(nlohmann::json& json, const Judgement& check) { json = of_check(check); }

void from_json(const nlohmann::json& json, Judgement& check) {
  check = {.check = json.at("name"),
           .precision = named(json.at("precision"), Precision::BFloat16, name_of),
           .worst_gap = number_in(json.at("worst_gap")),
           .allowance_used = number_in(json.at("allowance_used")),
           .steps = json.at("steps"),
           .tensors = json.at("tensors"),
           .unjudged = json.at("not_judged"),
           .skipped_steps = json.value("skipped_steps", std::vector<std::int64_t>())};
  read_outcome(json, check);
}

std::string as_json(const Result& result) {
  Json json{{"version", kResultVersion}, {"environment", Json::object()}, {"cases", Json::array()}};
  for (const auto& [name, value] : result.environment) json["environment"][name] = value;
  for (const CaseResult& one : result.cases) json["cases"].push_back(of_case(one));
  if (result.commit) json["commit"] = result.commit->empty() ? Json() : Json(*result.commit);
  return text_of(json);
}

std::string as_json(const Listing& listing) {
  Json json{{"version", kResultVersion}, {"gpus", listing.gpus}};
  for (const char* list : {"cases", "unfit", "faults", "harmless"}) json[list] = Json::array();
  for (const Listing::Pair& pair : listing.pairs) {
    Json entry{{"name", pair.name}, {"needs", of_needs(pair.needs)}};
    if (!pair.reason.empty()) entry["reason"] = pair.reason;
    json[pair.reason.empty() ? "cases" : "unfit"].push_back(entry);
  }
  for (const Listing::Change& change : listing.changes) {
    Json entry{{"name", change.name},
               {"case", change.shown_on},
               {"summary", change.summary},
               {"needs", of_needs(change.needs)}};
    for (const Cause cause : change.causes) entry["causes"].push_back(id_of(cause));
    json[change.causes.empty() ? "harmless" : "faults"].push_back(entry);
  }
  return text_of(json);
}

}  // namespace lockstep
