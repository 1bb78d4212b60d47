#pragma once

#include <filesystem>

#include "harness/core/trace/header.hpp"
#include "harness/core/trace/record.hpp"

namespace lockstep {

/// A stored trace. Whatever is wrong with it throws std::runtime_error, with the file and the cause.
class Trace {
 public:
  /// Reads trace.json, and sees that each step has its file.
  explicit Trace(std::filesystem::path folder);

  [[nodiscard]] const Header& header() const { return header_; }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  /// The file of a step, or for −1 the initial state: its trace keys, unwrapped and in forward order.
  [[nodiscard]] Record read(std::int64_t step) const;
  /// Throws unless the step's file is whole, and reads none of its data.
  void verify(std::int64_t step) const;

 private:
  std::filesystem::path folder_;
  Header header_;
  std::unordered_map<std::string, std::size_t> places_;  ///< in forward order, of parameters and their modules
};

/// Writes a trace that can be read after each step.
class TraceWriter {
 public:
  /// Throws std::runtime_error if the folder holds anything, unless that is a trace and may be overwritten.
  TraceWriter(std::filesystem::path folder, bool overwrite);

  /// The initial state first, and then each step.
  void add(const Record& record);
  void save_header() const;

  Header header{.steps = -1};

 private:
  std::filesystem::path folder_;
};

}  // namespace lockstep
