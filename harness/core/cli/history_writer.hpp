#pragma once

#include <filesystem>
#include <string>

#include "harness/core/report/result.hpp"

namespace lockstep {

/// results/ in the checkout, or without the launcher in the current folder.
std::filesystem::path results_folder();
std::filesystem::path usual_history();

/// With -dirty if it has changes outside results/; "unknown" if the folder is in no checkout.
std::string commit_of(const std::filesystem::path& folder);

/// The processor, its threads and any GPU.
std::string machine_label(const Named<std::string>& environment);

/// Throws UsageError now, if rows could not be appended later.
void require_usable_history(const std::filesystem::path& file);

/// Appends a row for each series that was timed. The environment has the commit and the machine's label.
void log_speeds(const Result& result, const std::filesystem::path& file);

}  // namespace lockstep
