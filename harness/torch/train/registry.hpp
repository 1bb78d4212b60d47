#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "harness/core/judge/cause.hpp"
#include "harness/torch/train/loop.hpp"

namespace lockstep {

/// Why something does not fit a training; nothing if it does.
using SkipReason = std::optional<std::string>;
using Needs = std::function<SkipReason(const TrainingConfig&)>;

/// Whether a mode splits each batch over --replicas, and what they then are.
enum class Replicas : std::uint8_t { None, Threads, Processes };

/// The contract of a mode whose replicas each normalise their own shard.
inline void declare_batch_norm_per_replica(TrainingConfig& config) {
  if (config.scenario.has.batch_norm) config.contract.batch_norm_shards = config.shards();
}

/// For a mode with an update of its own, which it must know to be the right one.
inline SkipReason needs_known_update(const TrainingConfig& config) {
  return has_factory(config.scenario.recipe) ? "its optimizer comes from a factory, and is no Sgd or Adam of the recipe"
                                             : SkipReason();
}

/// How much of a step a mode wraps. Combined modes are installed from the inside out, whatever order they are named in.
enum class Reach : std::uint8_t {
  Part,     ///< a stage or two
  Passes,   ///< the order of one replica's forward and backward passes
  Shard,    ///< one replica's samples
  Step,     ///< the passes of the whole batch; two such modes combine only as the axes of a mesh
  Process,  ///< settings that all threads share
};

/// One of the parts that a mode may replace.
inline constexpr const char* kFormatOfThePasses = "the format of the passes";

/// A way to speed training up, as changes to the stages of the loop.
struct StagedMode {
  std::string name;
  Reach reach = Reach::Part;
  std::vector<std::string> scenarios;  ///< those that it is written for; if empty, all
  std::vector<std::string> replaces;   ///< parts of the step, of which no other mode in a case may replace one
  std::set<Feature> features;
  Needs needs = [](const TrainingConfig&) { return SkipReason(); };
  /// The same, where it takes trial passes to tell. It is asked when a case is run, and not when it is listed.
  Needs needs_of_the_model = [](const TrainingConfig&) { return SkipReason(); };
  Replicas replicas = Replicas::None;
  std::optional<Axis> axis;  ///< of its processes, if it can share a mesh with another mode
  bool needs_gpu = false;
  bool launches_cuda = false;  ///< on a GPU it runs a kernel of its own, which a simulated one cannot
  /// What the reference may know of it.
  std::function<void(TrainingConfig&)> declare = [](TrainingConfig&) {};
  std::function<void(Loop&)> install;
  bool users_own = false;  ///< so that it has cases even where a scenario names its usual modes
};

/// A change to a mode from outside: a defect that a check must catch or, with no causes, a harmless change that it
/// must let pass.
struct Fault {
  std::string name;
  std::string summary;
  std::string shown_on;  ///< a case
  std::vector<Cause> causes;
  std::int64_t first_step = 0;
  Needs needs;
  std::function<void(Loop&)> inject = [](Loop&) {};
  std::optional<std::int64_t> batch;     ///< a default of its own
  std::optional<std::int64_t> replicas;  ///< likewise
  /// A change to the scenario, for both sides, without which the fault would lie dormant.
  std::function<void(Recipe&)> amend = [](Recipe&) {};
  /// False if only the sizes of its own case are known to show it, so that no other program tests itself with it.
  bool shows_wherever_it_fits = true;

  [[nodiscard]] bool harmless() const { return causes.empty(); }
};

/// All that is linked into the program.
struct Registry {
  Named<std::function<detail::AnyScenario(Size)>> scenarios;
  Named<StagedMode> modes;
  std::vector<std::string> combinations;  ///< cases with several modes that run by default
  Named<Fault> faults;
  std::function<std::unique_ptr<ReferenceTraining>(const TrainingConfig&)> reference;
  std::string mistake;  ///< in a registration, which the first command reports

  /// That mistake, or a mode that is written for no scenario that there is.
  [[nodiscard]] SkipReason first_mistake() const;
};

Registry& registry();

/// Call these from the initialiser of a constant at namespace scope.
bool add_mode(const StagedMode& mode);
bool add_combinations(const std::vector<std::string>& cases);
bool add_faults(const std::vector<Fault>& faults);

}  // namespace lockstep
