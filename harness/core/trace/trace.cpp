#include "harness/core/trace/trace.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <fstream>
#include <regex>

#include "harness/core/system/files.hpp"
#include "harness/core/system/wording.hpp"
#include "harness/core/trace/safetensors.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

constexpr const char* kHeaderFile = "trace.json";

fs::path file_of(const fs::path& folder, std::int64_t step) {
  return folder / (step < 0 ? "initial.safetensors" : fmt::format("step-{:06}.safetensors", step));
}

Header read_header(const fs::path& folder) {
  const fs::path file = folder / kHeaderFile;
  if (!fs::is_directory(folder))
    throw std::runtime_error(
        fmt::format("{} is not a folder; a trace is one with a {} in it", folder.string(), kHeaderFile));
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

}  // namespace

Trace::Trace(fs::path folder) : folder_(std::move(folder)), header_(read_header(folder_)) {
  for (std::int64_t step = -1; step < header_.steps; ++step) {
    if (!fs::exists(file_of(folder_, step))) {
      throw std::runtime_error(fmt::format("{} is missing, though {} lists {}", file_of(folder_, step).string(),
                                           kHeaderFile, so_many(header_.steps, "step")));
    }
  }
  for (const std::string& given : header_.order) {
    const std::string name = unwrapped(given);
    places_.try_emplace(name, places_.size());
    places_.try_emplace(module_of(name), places_.size());
  }
}

Record Trace::read(std::int64_t step) const {
  const Record stored = read_safetensors(file_of(folder_, step), is_trace_key);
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

void Trace::verify(std::int64_t step) const {
  read_safetensors(file_of(folder_, step), [](const std::string&) { return false; });
}

TraceWriter::TraceWriter(fs::path folder, bool overwrite) : folder_(std::move(folder)) {
  fs::create_directories(folder_);
  const std::vector<fs::path> files(fs::directory_iterator(folder_), {});
  const std::regex own(R"((trace\.json|(initial|step-\d+)\.safetensors)(\.partial)?)");
  for (const fs::path& file : files) {
    if (!std::regex_match(file.filename().string(), own)) {
      throw std::runtime_error(fmt::format("{} holds {}, which is no part of a trace; name a new or empty folder",
                                           folder_.string(), file.filename().string()));
    }
  }
  if (!files.empty() && !overwrite)
    throw std::runtime_error(folder_.string() + " holds a trace already; name another folder, or add --overwrite");
  fs::remove(folder_ / kHeaderFile);
  for (const fs::path& file : files) fs::remove(file);
}

void TraceWriter::add(const Record& record) {
  write_safetensors(file_of(folder_, header.steps), record);
  ++header.steps;
  save_header();
}

void TraceWriter::save_header() const { replace_file(folder_ / kHeaderFile, {header.text()}); }

}  // namespace lockstep
