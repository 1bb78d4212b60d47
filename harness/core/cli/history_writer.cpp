#include "harness/core/cli/history_writer.hpp"

#include <fmt/format.h>
#include <unistd.h>

#include <cstring>

#include "harness/core/engine/options.hpp"
#include "harness/core/history/store.hpp"
#include "harness/core/system/process.hpp"
#include "harness/core/system/shell.hpp"

namespace lockstep {

namespace fs = std::filesystem;

fs::path results_folder() { return checkout().value_or("") / "results"; }

fs::path usual_history() { return results_folder() / "history.csv"; }

std::string commit_of(const fs::path& folder) {
  const Finished head = run_process({"git", "-C", folder, "rev-parse", "HEAD"});
  if (head.status != 0) return "unknown";
  const Finished changes = run_process({"git", "-C", folder, "diff", "--quiet", "HEAD", "--", ":/", ":!results"});
  return head.output.substr(0, head.output.find('\n')) + (changes.status == 0 ? "" : "-dirty");
}

std::string machine_label(const Named<std::string>& environment) {
  const std::string* gpu = environment.find("gpu");
  const std::string* threads = environment.find("threads");
  return fmt::format("{}{}{}", environment["machine"], threads != nullptr ? ", threads " + *threads : "",
                     gpu != nullptr ? ", " + *gpu : "");
}

void require_usable_history(const fs::path& file) {
  fs::path place = fs::weakly_canonical(fs::absolute(file));
  if (fs::exists(place) && !(fs::is_regular_file(place) && fs::is_empty(place))) read_history(file);
  const bool read_only = fs::exists(place) && access(place.c_str(), W_OK) != 0;
  do place = place.parent_path();
  while (!fs::exists(place));
  if (read_only || access((place / ".").c_str(), W_OK) != 0) {
    throw UsageError(fmt::format("the history {} cannot be written: {}; use --history FILE or --no-history",
                                 file.string(), std::strerror(errno)));
  }
}

void log_speeds(const Result& result, const fs::path& file) {
  const Named<std::string>& facts = result.environment;
  std::vector<HistoryRow> entries;
  for (const Speed& speed : result.speeds()) {
    entries.push_back({{"time", facts["time"]},
                       {"commit", facts["commit"]},
                       {"name", speed.series},
                       {"machine", facts["machine"]},
                       {"samples_per_second", speed.samples_per_second.median},
                       {"lower_quartile", speed.samples_per_second.low},
                       {"upper_quartile", speed.samples_per_second.high},
                       {"speedup", speed.speedup.median},
                       {"peak_bytes", static_cast<double>(speed.peak_bytes)},
                       {"deterministic_ratio", ""},
                       {"libtorch", facts["libtorch"]},
                       {"driver", facts.find("driver") != nullptr ? facts["driver"] : ""},
                       {"accepted", ""},
                       {"history_version", static_cast<double>(kHistoryVersion)}});
    if (speed.deterministic_ratio) entries.back().set("deterministic_ratio", *speed.deterministic_ratio);
  }
  if (!entries.empty()) append_to_history(file, entries);
}

}  // namespace lockstep
