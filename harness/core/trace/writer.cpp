#include "harness/core/trace/writer.hpp"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <regex>

#include "harness/core/system/files.hpp"
#include "harness/core/trace/layout.hpp"
#include "harness/core/trace/safetensors.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

/// A smaller tensor takes no more room than the reference to it would.
constexpr std::size_t kFewestSharedBytes = 256;

}  // namespace

bool is_part_of_a_trace(const std::string& name) {
  static const std::regex kOwn(
      R"((trace\.json|(initial|step-\d+)\.safetensors)(\.partial)?|next\.partial|float64|lowered|cuts|near|(probe|repeat)-\d+)");
  return std::regex_match(name, kOwn);
}

TraceWriter::TraceWriter(fs::path folder, bool overwrite) : folder_(std::move(folder)) {
  fs::create_directories(folder_);
  for (const fs::path& file : fs::recursive_directory_iterator(folder_)) {
    if (!is_part_of_a_trace(file.filename()) || (!file.has_extension() && !fs::is_directory(file))) {
      throw std::runtime_error(fmt::format("{} holds {}, which is no part of a trace; name a new or empty folder",
                                           folder_.string(), file.lexically_relative(folder_).string()));
    }
  }
  const std::vector<fs::path> files(fs::directory_iterator(folder_), {});
  if (!files.empty() && !overwrite)
    throw std::runtime_error(folder_.string() + " holds a trace already; name another folder, or add --overwrite");
  fs::remove(folder_ / layout::kHeader);
  for (const fs::path& file : files) fs::remove_all(file);
}

bool TraceWriter::is_as_left(const Named<std::uint64_t>& digests) const {
  const auto lasts = [](const auto& item) {
    const std::optional<Kind> kind = find_kind(item.first);
    return kind && (is_state(*kind) || kind == Kind::Replica);
  };
  return std::ranges::count_if(last_, lasts) == std::ssize(digests) &&
         std::ranges::all_of(digests, [&](const auto& item) {
           const Held* held = last_.find(item.first);
           return held != nullptr && held->digest == item.second;
         });
}

void TraceWriter::add(const TraceStep& step, const std::string& leader) {
  Record stored;
  Named<Held> now;
  nlohmann::json unchanged = nlohmann::json::object();
  std::uint64_t fingerprint = 0;
  const auto put = [&](const std::string& key, const Array& array, std::uint64_t digest, const Held* earlier) {
    if (earlier != nullptr && earlier->digest == digest && array.bytes() >= kFewestSharedBytes) {
      unchanged[key] = {earlier->step, earlier->key};
      now.set(key, *earlier);
    } else {
      stored.set(key, array);
      now.set(key, {.digest = digest, .step = header.steps, .key = key});
    }
  };
  if (const Named<std::uint64_t> digests = step.entering.map(digest_of); !is_as_left(digests)) {
    for (const auto& [key, array] : step.entering)
      put(std::string(layout::kEntering) + key, array, digests[key], last_.find(key));
  }
  std::unordered_map<const void*, std::string> cuts;  // one layer's output is often the next one's input
  for (const auto& [key, array] : step.taken) {
    const Held* twin =
        kind_of(key) == Kind::Cut ? now.find(cuts.try_emplace(array.data.get(), key).first->second) : nullptr;
    put(key, array, digest_of(array), twin != nullptr ? twin : last_.find(key));
    fingerprint += now[key].digest * (std::hash<std::string>()(key) | 1);
  }
  for (const auto& [key, array] : step.evaluation)
    put(key, array, digest_of(array), now.find("param/" + Key::parse(key).name));

  Metadata metadata{{layout::kFingerprint, fmt::format("{:016x}", fingerprint)}};
  if (!leader.empty()) metadata[layout::kLeader] = leader;
  if (!unchanged.empty()) metadata[layout::kUnchanged] = unchanged.dump();
  write_safetensors(layout::file_of(folder_, header.steps), stored, metadata);
  last_ = std::move(now);
  ++header.steps;
  save_header();
}

void TraceWriter::close() {
  header.closed = true;
  save_header();
}

void TraceWriter::save_header() const { replace_file(folder_ / layout::kHeader, {header.text()}); }

}  // namespace lockstep
