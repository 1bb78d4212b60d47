#include "harness/core/trace/trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <map>

#include "harness/core/system/wording.hpp"
#include "harness/core/trace/held.hpp"
#include "harness/core/trace/json_text.hpp"
#include "harness/core/trace/layout.hpp"
#include "harness/core/trace/safetensors.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

using layout::file_of;

Header read_header(const fs::path& folder) {
  const fs::path file = folder / layout::kHeader;
  if (!fs::is_directory(folder))
    throw std::runtime_error(
        fmt::format("{} is not a folder; a trace is one with a {} in it", folder.string(), layout::kHeader));
  try {
    if (!fs::is_regular_file(file)) throw std::runtime_error("it is missing, so the folder is no trace");
    if (fs::file_size(file) > kLargestHeader)
      throw std::runtime_error(fmt::format("it is past the limit of {} bytes", kLargestHeader));
    std::ifstream stream(file, std::ios::binary);
    if (!stream) throw std::system_error(errno, std::generic_category(), "it cannot be read");
    return Header::parse(std::string(std::istreambuf_iterator<char>(stream), {}));
  } catch (const std::runtime_error& error) {
    throw std::runtime_error(fmt::format("{}: {}", file.string(), error.what()));
  }
}

std::string module_of(const std::string& name) { return name.substr(0, name.rfind('.') + 1); }

bool is_trace_key(const std::string& key) {
  const std::optional<Kind> kind = find_kind(key);
  if (kind != Kind::Replica) return kind.has_value();
  const std::optional<Kind> copied = find_kind(Key::parse(key).name);
  return copied && copied != Kind::Replica;
}

/// A rank's tensor is stored only where it differs from the first rank's.
Record with_each_rank(const Record& record, std::int64_t ranks) {
  Record all = record;
  for (std::int64_t rank = 1; rank < ranks; ++rank) {
    for (const auto& [text, array] : record) {
      Key key = Key::parse(text);
      if (key.kind != Kind::Gradient && (!is_state(key.kind) || key.kind == Kind::Buffer)) continue;
      const Array* own = record.find(fmt::format("replica/{}/{}", rank, text));
      key.name += fmt::format("@{}", rank);
      all.set(key.text(), own != nullptr ? *own : array);
    }
  }
  return all;
}

/// Of a tensor that a run holds, the file has only the dtype.
void add_places(const nlohmann::json& places, Record& stored) {
  for (const auto& [key, place] : places.items()) {
    if (stored.find(key) == nullptr) continue;
    Array array = stored[key];
    array.shape = place.at(2).get<std::vector<std::int64_t>>();
    const auto held = std::make_shared<Held>();
    held->room = place.at(0);
    held->number = place.at(1);
    array.held = held;
    stored.set(key, std::move(array));
  }
}

}  // namespace

Trace::Trace(fs::path folder) : folder_(std::move(folder)), header_(read_header(folder_)) {
  for (std::int64_t step = -1; step < header_.steps; ++step) {
    if (!fs::exists(file_of(folder_, step))) {
      throw std::runtime_error(fmt::format("{} is missing, though {} lists {}", file_of(folder_, step).string(),
                                           layout::kHeader, so_many(header_.steps, "step")));
    }
  }
  for (const std::string& given : header_.order) {
    const std::string name = unwrapped(given);
    places_.try_emplace(name, places_.size());
    places_.try_emplace(module_of(name), places_.size());
  }
}

bool Trace::has_step(std::int64_t step) const {
  if (await_) {
    await_(step);
    header_ = read_header(folder_);
  }
  return step < header_.steps;
}

Record Trace::stored_in(std::int64_t step) const {
  const fs::path file = file_of(folder_, step);
  if (header_.version == 1) return read_safetensors(file, is_trace_key);
  const auto is_known = [](const std::string& key) {
    return is_trace_key(key.starts_with(layout::kEntering) ? key.substr(layout::kEntering.size()) : key);
  };
  Metadata metadata;
  Record stored = read_safetensors(file, is_known, &metadata);
  try {
    // For each earlier file, the keys there and the keys here.
    std::map<std::int64_t, std::multimap<std::string, std::string>> elsewhere;
    const nlohmann::json unchanged = parse_object(metadata.try_emplace(layout::kUnchanged, "{}").first->second);
    for (const auto& item : unchanged.items()) {
      if (is_known(item.key())) elsewhere[item.value().at(0)].emplace(item.value().at(1), item.key());
    }
    for (const auto& place : elsewhere) {
      if (place.first < -1 || place.first > step)
        throw std::runtime_error(fmt::format("it names step {}", place.first));
      const Record there = read_safetensors(file_of(folder_, place.first),
                                            [&](const std::string& key) { return place.second.contains(key); });
      for (const auto& [theirs, own] : place.second) stored.set(own, there[theirs]);
    }
    if (metadata.contains(layout::kHeld)) {
      if (!await_) throw std::runtime_error("the run that held it has ended");
      add_places(parse_object(metadata[layout::kHeld]), stored);
    }
    if (!metadata.contains(layout::kAsLeader)) return stored;
    if (leader_ == nullptr || !leader_->has_step(step))
      throw std::runtime_error("compare it with the trace that it followed");
    const Record led = leader_->read(step).taken;
    for (const std::string& key : nlohmann::json::parse(metadata[layout::kAsLeader]).get<std::vector<std::string>>())
      stored.set(key, led[key]);
    return stored;
  } catch (const std::exception& error) {
    throw std::runtime_error(
        fmt::format("{}: a tensor that it leaves to another file cannot be read: {}", file.string(), error.what()));
  }
}

TraceStep Trace::read(std::int64_t step) const {
  std::ignore = has_step(step);
  const Record stored = stored_in(step);
  const auto evaluates = [&](const std::string& key) {
    return header_.version > 1 && (key.starts_with("eval/") || key.starts_with("export/"));
  };
  const auto takes = [&](const std::string& key) { return !key.starts_with(layout::kEntering) && !evaluates(key); };
  return {.entering = in_forward_order(stored.under(std::string(layout::kEntering)), step),
          .taken = with_each_rank(in_forward_order(only(stored, takes), step), unfolded_),
          .evaluation = in_forward_order(only(stored, evaluates), step)};
}

Record Trace::in_forward_order(const Record& stored, std::int64_t step) const {
  std::vector<std::tuple<std::size_t, std::string, const Array*>> placed;
  for (const auto& [given, array] : stored) {
    const std::string key = unwrapped(given);
    const std::string name = Key::parse(key).name;
    const auto own = places_.find(name);
    const auto place = own != places_.end() ? own : places_.find(module_of(name));
    placed.emplace_back(place != places_.end() ? place->second : places_.size(), key, &array);
  }
  // Without an order, layer 2 at least comes before layer 10.
  std::ranges::sort(placed, [](const auto& one, const auto& other) {
    return std::get<0>(one) != std::get<0>(other)
               ? std::get<0>(one) < std::get<0>(other)
               : strverscmp(std::get<1>(one).c_str(), std::get<1>(other).c_str()) < 0;
  });
  Record record;
  for (const auto& [place, key, array] : placed) {
    if (record.find(key) != nullptr) {
      throw std::runtime_error(fmt::format("{}: two of its tensors are '{}' once module. and _orig_mod. are ignored",
                                           file_of(folder_, step).string(), key));
    }
    record.set(key, *array);
  }
  return record;
}

Fingerprints Trace::verify(std::int64_t step) const {
  Metadata metadata;
  read_safetensors(
      file_of(folder_, step), [](const std::string&) { return false; }, header_.version > 1 ? &metadata : nullptr);
  return {.own = metadata[layout::kFingerprint], .leader = metadata[layout::kLeader]};
}

}  // namespace lockstep
