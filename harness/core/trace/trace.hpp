#pragma once

#include <filesystem>
#include <unordered_map>

#include "harness/core/trace/header.hpp"
#include "harness/core/trace/record.hpp"

namespace lockstep {

/// What one file of a trace holds.
struct TraceStep {
  Record entering;    ///< the state before the step; empty if it is as the last step left it
  Record taken;       ///< all that the step made, and the state after it
  Record evaluation;  ///< after the step, if there was one
};

/// What stands for the contents of a file, and of the leader's file that its writer followed. Either may be empty.
struct Fingerprints {
  std::string own;
  std::string leader;
};

/// A stored trace. Whatever is wrong with it throws std::runtime_error, with the file and the cause.
class Trace {
 public:
  /// Reads trace.json, and sees that each step has its file.
  explicit Trace(std::filesystem::path folder);

  [[nodiscard]] const Header& header() const { return header_; }
  [[nodiscard]] const std::filesystem::path& folder() const { return folder_; }

  /// For a trace that a run may still be writing, and whose large tensors that may hold. `await` returns once the
  /// file of a step is there, or never will be.
  void keep_up(std::function<void(std::int64_t step)> await) { await_ = std::move(await); }
  /// This brings the header up to date.
  [[nodiscard]] bool has_step(std::int64_t step) const;

  /// The file of a step, or for −1 the initial state: its trace keys, unwrapped and in forward order.
  [[nodiscard]] TraceStep read(std::int64_t step) const;
  /// Throws unless the step's file is whole, and reads none of its data.
  [[nodiscard]] Fingerprints verify(std::int64_t step) const;

  /// A follower may leave out tensors that have its leader's bits. They are then read from this one.
  void borrow_from(const Trace& leader) { leader_ = &leader; }

  /// For ranks that each train tensors of their own: from now on, a gradient or a tensor of the state is also read
  /// for each further rank, as NAME@RANK.
  void unfold(std::int64_t ranks) { unfolded_ = ranks; }

 private:
  /// Under the keys that the writer gave, with the tensors that other files hold for this one.
  [[nodiscard]] Record stored_in(std::int64_t step) const;
  [[nodiscard]] Record in_forward_order(const Record& stored, std::int64_t step) const;

  std::filesystem::path folder_;
  mutable Header header_;
  std::function<void(std::int64_t)> await_;
  std::unordered_map<std::string, std::size_t> places_;  ///< in forward order, of parameters and their modules
  const Trace* leader_ = nullptr;
  std::int64_t unfolded_ = 1;
};

}  // namespace lockstep
