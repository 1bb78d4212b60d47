#pragma once

#include <memory>
#include <string>

#include "harness/core/engine/options.hpp"
#include "harness/core/report/result.hpp"
#include "harness/torch/train/registry.hpp"

namespace lockstep {

/// A scenario in a mode, ready to run.
struct Case {
  std::string name;
  Options options;
  TrainingConfig config;
  const Fault* fault = nullptr;
  bool has_replicas = false;  ///< --replicas applies to it
  SkipReason unfit;           ///< why the mode does not fit the scenario
  SkipReason unavailable;     ///< why it cannot run on this machine

  /// Throws UsageError for an unknown name. `validate` is left to the caller, who may drop the case instead.
  static Case make(const std::string& name, const Options& options);
  static Case make(const std::string& name, const RunSpec& spec = {}) { return make(name, Options{spec}); }

  /// Throws UsageError if the options contradict each other for this case.
  void validate() const;
  /// Numbers that suit other cases may not suit a mesh. That is a mistake only if the user named this case.
  [[nodiscard]] SkipReason why_mesh_is_unfit() const;

  /// Why it is skipped, if it is.
  [[nodiscard]] SkipReason skip_reason() const { return unfit ? unfit : unavailable; }
  [[nodiscard]] std::string scenario() const { return name.substr(0, name.find('/')); }

  /// The same scenario and settings, trained plainly.
  [[nodiscard]] Case plain() const;

  /// The mode's trainer, for `config` or a variant of it.
  [[nodiscard]] std::unique_ptr<Training> candidate(const TrainingConfig& variant) const;

  [[nodiscard]] Settings settings() const;
  /// The flags that make this training, for so many steps.
  [[nodiscard]] std::vector<std::string> flags(std::int64_t steps) const;
  /// Its name in the history: with each setting that is not the default, as `bench` would be given it.
  [[nodiscard]] std::string series() const;
  /// The command that runs the first `steps` of this case again.
  [[nodiscard]] std::string replay(std::int64_t steps) const;
};

/// Throws UsageError if there is no such fault or harmless change.
const Fault& fault_named(const std::string& name);

}  // namespace lockstep
