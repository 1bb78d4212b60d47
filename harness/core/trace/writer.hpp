#pragma once

#include "harness/core/trace/trace.hpp"

namespace lockstep {

/// Writes a trace that can be read after each step.
class TraceWriter {
 public:
  /// Throws std::runtime_error if the folder holds anything, unless that is a trace and may be overwritten.
  TraceWriter(std::filesystem::path folder, bool overwrite);

  /// The initial state first, and then each step. A follower gives the fingerprint of its leader's file.
  void add(const TraceStep& step, const std::string& leader = "");
  /// Says that the recording ended as it should. Without this, no comparison of the trace passes.
  void close();

  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  Header header{.steps = -1};

 private:
  /// Where a tensor's bytes are.
  struct Held {
    std::uint64_t digest;
    std::int64_t step;
    std::string key;
  };

  /// Whether this is the state that the last step left.
  [[nodiscard]] bool is_as_left(const Named<std::uint64_t>& digests) const;
  void save_header() const;

  std::filesystem::path folder_;
  Named<Held> last_;  ///< of the file before
};

/// Whether a trace's folder holds files or folders of this name.
bool is_part_of_a_trace(const std::string& name);

}  // namespace lockstep
