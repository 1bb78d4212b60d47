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

Precision precision_named(const std::string& name) {
  for (const Precision each :
       {Precision::Float64, Precision::Float32, Precision::Tf32, Precision::Float16, Precision::BFloat16}) {
    if (name_of(each) == name) return each;
  }
  throw std::runtime_error(
      fmt::format("its 'precision' is '{}'; use float64, float32, tf32, float16 or bfloat16", name));
}

}  // namespace

Header Header::parse(std::string_view text) {
  const Json json = parse_object(text);
  if (json.value("format", Json()) != kFormat)
    throw std::runtime_error(fmt::format("its 'format' is not '{}'", kFormat));
  if (const std::int64_t version = count_in(json, "version", 1, 1'000'000); version > kVersion) {
    throw std::runtime_error(
        fmt::format("it has version {}, and this lockstep reads up to version {}; use a newer one", version, kVersion));
  }
  Header header{.steps = count_in(json, "steps", 0, kMostSteps)};
  if (json.contains("start")) header.start = count_in(json, "start", 0, 1'000'000'000'000);
  read(json, "order", "a list of names", header.order);
  read(json, "follows", "true or false", header.follows);
  read(json, "only", "a list of globs", header.only);
  read(json, "omitted", "a list of keys", header.omitted);
  read(json, "skipped", "a list of steps", header.skipped);
  read(json, "declares", "a list of names", header.declares);

  std::string precision;
  read(json, "precision", "a name", precision);
  if (!precision.empty()) header.precision = precision_named(precision);
  if (!json.value("records", Json()).is_null()) {
    std::vector<std::string> names;
    read(json, "records", "a list of kinds of key", names);
    header.records.clear();
    for (const std::string& name : names) {
      if (const auto kind = find_kind(name) ? find_kind(name) : find_kind(name + "/")) header.records.insert(*kind);
    }
  }
  if (const Json env = json.value("env", Json()); env.is_object()) {
    for (const auto& item : env.items())
      header.env.set(item.key(), item.value().is_string() ? item.value().get<std::string>() : item.value().dump());
  }
  return header;
}

std::string Header::text() const {
  nlohmann::ordered_json json{{"format", kFormat}, {"version", kVersion}, {"steps", steps}, {"follows", follows}};
  if (precision) json["precision"] = name_of(*precision);
  for (const Kind kind : records) json["records"].push_back(name_of(kind));
  if (!skipped.empty()) json["skipped"] = skipped;
  if (!declares.empty()) json["declares"] = declares;
  for (const auto& [name, value] : env) json["env"][name] = value;
  json["order"] = order;
  return json.dump(1, ' ', false, Json::error_handler_t::replace) + "\n";
}

bool Header::looks_for(const std::string& key) const {
  const auto keeps = [&](const std::string& glob) { return fnmatch(glob.c_str(), key.c_str(), 0) == 0; };
  return records.contains(kind_of(key)) && !omitted.contains(key) && (only.empty() || std::ranges::any_of(only, keeps));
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
