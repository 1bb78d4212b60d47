#include "harness/core/trace/header.hpp"

#include <fmt/format.h>
#include <fnmatch.h>

#include "harness/core/trace/json_text.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

constexpr const char* kFormat = "lockstep-trace";

/// Leaves `target` as it is if the field is absent or null.
template <class Target>
void read(const Json& json, const char* field, const char* expected, Target& target) {
  try {
    if (json.contains(field) && !json[field].is_null()) target = json[field].get<Target>();
  } catch (const Json::exception&) {
    throw std::runtime_error(fmt::format("its '{}' is not {}", field, expected));
  }
}

std::int64_t count_in(const Json& json, const char* field, std::int64_t least, std::int64_t most) {
  const Json value = json.value(field, Json());
  const double number = value.is_number() ? value.get<double>() : -1;
  if (number < static_cast<double>(least) || number > static_cast<double>(most) || number != std::floor(number)) {
    throw std::runtime_error(fmt::format("its '{}' is {}; it must be a whole number from {} to {}", field,
                                         json.contains(field) ? value.dump().substr(0, 40) : "missing", least, most));
  }
  return static_cast<std::int64_t>(number);
}

/// Nothing if the field is absent.
std::optional<Precision> precision_in(const Json& json, const char* field) {
  std::string name;
  read(json, field, "a name", name);
  if (name.empty()) return std::nullopt;
  for (const Precision each :
       {Precision::Float64, Precision::Float32, Precision::Tf32, Precision::Float16, Precision::BFloat16}) {
    if (name_of(each) == name) return each;
  }
  throw std::runtime_error(
      fmt::format("its '{}' is '{}'; use float64, float32, tf32, float16 or bfloat16", field, name));
}

Named<std::string> texts_in(const Json& json, const char* field) {
  Named<std::string> texts;
  if (const Json object = json.value(field, Json()); object.is_object()) {
    for (const auto& item : object.items())
      texts.set(item.key(), item.value().is_string() ? item.value().get<std::string>() : item.value().dump());
  }
  return texts;
}

void read_setup(const Json& json, Setup& setup) {
  if (!json.is_object()) throw std::runtime_error("its 'setup' is not an object");
  setup.formats.storage = precision_in(json, "storage").value_or(setup.formats.storage);
  setup.formats.arithmetic = precision_in(json, "arithmetic").value_or(setup.formats.storage);
  read(json, "memory", "a number", setup.formats.memory);
  read(json, "own_loop", "true or false", setup.own_loop);
  read(json, "has_float64", "true or false", setup.has_float64);
  read(json, "scales_loss", "true or false", setup.scales_loss);
  read(json, "statistics_per_replica", "true or false", setup.statistics_per_replica);
  const auto count = [&](const char* field, auto& target) {
    if (json.contains(field)) target = count_in(json, field, 0, Header::kMostSteps);
  };
  count("planted_overflow", setup.planted_overflow);
  count("least_steps", setup.least_steps);
  count("replicas", setup.replicas);
}

nlohmann::ordered_json json_of(const Setup& setup) {
  nlohmann::ordered_json json{{"storage", name_of(setup.formats.storage)},
                              {"arithmetic", name_of(setup.formats.arithmetic)},
                              {"memory", setup.formats.memory},
                              {"own_loop", setup.own_loop},
                              {"scales_loss", setup.scales_loss},
                              {"statistics_per_replica", setup.statistics_per_replica},
                              {"least_steps", setup.least_steps},
                              {"replicas", setup.replicas}};
  if (!setup.has_float64) json["has_float64"] = false;
  if (setup.planted_overflow) json["planted_overflow"] = *setup.planted_overflow;
  return json;
}

void read_version_2(const Json& json, Header& header) {
  header.asked = json.contains("asked") ? count_in(json, "asked", 0, Header::kMostSteps) : header.steps;
  header.closed = false;
  read(json, "closed", "true or false", header.closed);
  if (json.contains("setup")) read_setup(json["setup"], header.setup);
  header.placements = texts_in(json, "placements");
  header.lines = texts_in(json, "lines");
  read(json, "narrowed_by", "a list of names", header.narrowed_by);
  if (json.contains("run")) header.run = json["run"].dump();
  if (json.contains("audit")) header.audit = json["audit"].dump();
  read(json, "unrepeatable", "a text", header.unrepeatable);
  read(json, "notes", "a list of texts", header.notes);
  std::vector<std::array<std::string, 3>> unjudged;
  read(json, "unjudged", "a list of three texts each", unjudged);
  for (const auto& [name, what, why] : unjudged) {
    const std::optional<Omission> kind = find_omission(name);
    if (!kind) throw std::runtime_error(fmt::format("its 'unjudged' has the unknown kind '{}'", name));
    header.unjudged.push_back({*kind, what, why});
  }
  read(json, "frozen", "a list of names", header.frozen);
  read(json, "unheld", "a list of names", header.unheld);
}

}  // namespace

Header Header::parse(std::string_view text) {
  const Json json = parse_object(text);
  if (json.value("format", Json()) != kFormat)
    throw std::runtime_error(fmt::format("its 'format' is not '{}'", kFormat));
  const std::int64_t version = count_in(json, "version", 1, 1'000'000);
  if (version > kVersion) {
    throw std::runtime_error(
        fmt::format("it has version {}, and this lockstep reads up to version {}; use a newer one", version, kVersion));
  }
  Header header{
      .version = version, .steps = count_in(json, "steps", 0, kMostSteps), .closed = true, .setup = {.own_loop = true}};
  if (version >= 2) read_version_2(json, header);
  if (json.contains("start")) header.start = count_in(json, "start", 0, 1'000'000'000'000);
  read(json, "order", "a list of names", header.order);
  read(json, "follows", "true or false", header.follows);
  read(json, "only", "a list of globs", header.only);
  read(json, "omitted", "a list of keys", header.omitted);
  read(json, "skipped", "a list of steps", header.skipped);
  read(json, "declares", "a list of names", header.declares);

  header.precision = precision_in(json, "precision");
  if (!json.value("records", Json()).is_null()) {
    std::vector<std::string> names;
    read(json, "records", "a list of kinds of key", names);
    header.records.clear();
    for (const std::string& name : names) {
      if (const auto kind = find_kind(name) ? find_kind(name) : find_kind(name + "/")) header.records.insert(*kind);
    }
  }
  header.env = texts_in(json, "env");
  return header;
}

std::string Header::text() const {
  nlohmann::ordered_json json{{"format", kFormat}, {"version", kVersion}, {"steps", steps},
                              {"asked", asked},    {"closed", closed},    {"follows", follows}};
  if (precision) json["precision"] = name_of(*precision);
  for (const Kind kind : records) json["records"].push_back(name_of(kind));
  if (!skipped.empty()) json["skipped"] = skipped;
  if (!declares.empty()) json["declares"] = declares;
  for (const auto& [name, value] : env) json["env"][name] = value;
  json["setup"] = json_of(setup);
  if (!run.empty()) json["run"] = nlohmann::ordered_json::parse(run);
  if (!audit.empty()) json["audit"] = nlohmann::ordered_json::parse(audit);
  if (!unrepeatable.empty()) json["unrepeatable"] = unrepeatable;
  if (!narrowed_by.empty()) json["narrowed_by"] = narrowed_by;
  if (!notes.empty()) json["notes"] = notes;
  if (!frozen.empty()) json["frozen"] = frozen;
  if (!unheld.empty()) json["unheld"] = unheld;
  for (const auto& [key, placement] : placements) json["placements"][key] = placement;
  json["order"] = order;
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

bool Header::looks_for(const std::string& key) const {
  const auto keeps = [&](const std::string& some) {
    return std::ranges::any_of(only,
                               [&](const std::string& glob) { return fnmatch(glob.c_str(), some.c_str(), 0) == 0; });
  };
  const Kind kind = kind_of(key);
  if (!records.contains(kind) || omitted.contains(key)) return false;
  return only.empty() || keeps(key) ||
         ((kind == Kind::Parameter || kind == Kind::OptimizerState) &&
          declares.contains(declared::kUpdatesOfKeptGradients) && keeps("grad/" + Key::parse(key).name));
}

std::string unwrapped(const std::string& name) {
  std::string plain;
  for (std::size_t start = 0; start < name.size();) {
    const std::size_t end = std::min(name.find_first_of("./", start), name.size() - 1) + 1;
    const std::string_view part = std::string_view(name).substr(start, end - start);
    if (part != "module." && part != "_orig_mod.") plain += part;
    start = end;
  }
  return plain;
}

}  // namespace lockstep
