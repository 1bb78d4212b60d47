// Changes to a history file. Each waits for other writers, and then replaces the file whole or leaves it as it was.
// Rows, columns and the spelling that a spreadsheet gave it are kept.
#pragma once

#include <filesystem>
#include <functional>
#include <lockstep/named.hpp>
#include <set>
#include <variant>

#include "harness/core/history/history.hpp"

namespace lockstep {

/// A row to be written, by column.
using HistoryRow = Named<std::variant<std::string, double>>;

/// Makes the file and its folder if they are missing.
void append_to_history(const std::filesystem::path& file, const std::vector<HistoryRow>& entries);

/// Writes `reason` beside the runs on the lines that `choose` picks.
void accept_in_history(const std::filesystem::path& file, const std::string& reason,
                       const std::function<std::set<std::size_t>(History)>& choose);

}  // namespace lockstep
