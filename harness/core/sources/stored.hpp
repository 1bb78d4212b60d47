#pragma once

#include <filesystem>
#include <map>

#include "harness/core/engine/source.hpp"

namespace lockstep {

class StoredSource;

/// Writes runs of a training as traces, when they are first needed.
struct Producer {
  std::function<bool(const Run&)> offers = [](const Run&) { return false; };
  /// Throws std::runtime_error if the training fails.
  std::function<void(const Run&, const std::filesystem::path& folder, const Trace* leader)> write;
  /// The trace that a run follows, which holds the tensors that the two share. Null for a leader, whose further
  /// runs share theirs with its default run.
  std::function<const Trace*(StoredSource& own, const Run&)> leader_of = [](StoredSource&, const Run&) {
    return nullptr;
  };
  /// For runs that stay alive: returns once that has recorded a step, or has ended.
  std::function<void(const Run&, std::int64_t step)> reach = [](const Run&, std::int64_t) {};
  /// As Source::rewind. Whatever must be written anew has no trace.json afterwards.
  std::function<void(const Run&)> rewind = [](const Run&) {};
  bool cuts_in_default = false;  ///< the default run has cuts, and so stands for the plain run with cuts too
};

/// A trace, with the other runs of its training in folders within it. Given a producer, it stands for another program.
class StoredSource final : public Source {
 public:
  /// The producer writes the default run at once, if that is not there.
  explicit StoredSource(std::filesystem::path folder, Producer producer = {});

  /// The default run.
  Trace& trace() { return *trace_of({}); }

  /// As Trace::unfold, for all its runs.
  void unfold(std::int64_t ranks);

  /// Whether the run has been written.
  [[nodiscard]] bool holds(const Run& run) const;

  [[nodiscard]] bool offers(const Run& run) const override;
  std::unique_ptr<Trainer> lead(const Run& run) override { return follow(run); }
  std::unique_ptr<Follower> follow(const Run& run) override;
  Trace* trace_of(const Run& run) override;
  void rewind(const Run& run) override { producer_.rewind(run); }
  std::optional<Judgement> audit(std::int64_t steps) override;
  [[nodiscard]] std::string why_unrepeatable() const override;

 private:
  [[nodiscard]] std::filesystem::path folder_of(const Run& run) const;
  /// Unless it is there.
  void write(const Run& run, const Trace* leader);

  std::filesystem::path folder_;
  Producer producer_;
  std::int64_t unfolded_ = 1;
  std::map<std::string, Trace> traces_;  ///< by their folders within it
};

}  // namespace lockstep
