#include "harness/torch/run/case.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <set>
#include <sstream>

#include "harness/core/system/shell.hpp"
#include "harness/core/system/wording.hpp"
#include "harness/torch/audit/audit.hpp"
#include "harness/torch/audit/operator_log.hpp"
#include "harness/torch/data/image_files.hpp"
#include "harness/torch/distributed/group.hpp"
#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/run/follow_trace.hpp"
#include "harness/torch/run/ranks.hpp"
#include "harness/torch/train/cuts.hpp"

namespace lockstep {
namespace {

constexpr std::int64_t kDefaultThreads = 4;
constexpr std::int64_t kDefaultProcesses = 2;

template <class Entry>
const Entry& look_up(const Named<Entry>& entries, const std::string& name, const std::string& complaint) {
  if (const Entry* entry = entries.find(name)) return *entry;
  std::set<std::string> known;
  for (const auto& item : entries) known.insert(item.first);
  throw UsageError(fmt::format("{}; use one of {}", complaint, fmt::join(known, ", ")));
}

/// A GPU that was asked for and is missing is an error. One that only the mode needs is a reason to skip.
void choose_device(Case& made, bool mode_needs_gpu) {
  const Options& options = made.options;
  if (options.device == "cpu" && mode_needs_gpu) made.unavailable = "it needs a GPU, and --device is cpu";
  if (options.device == "cpu" || (options.device.empty() && !mode_needs_gpu)) return;
  if (gpu::count() > 0) {
    made.config.device = at::Device(at::kCUDA, 0);
  } else if (options.device.empty() || options.if_available) {
    made.unavailable = "it needs a GPU, and " + gpu::why_none();
  } else {
    throw UsageError(fmt::format("--device cuda: {}; use --device cpu", gpu::why_none()));
  }
}

/// Read once, however many cases use it.
std::shared_ptr<const Images> images_in(const std::string& folder) {
  static std::map<std::string, std::shared_ptr<const Images>> read;
  if (folder.empty()) return nullptr;
  std::shared_ptr<const Images>& images = read[folder];
  try {
    if (!images) images = std::make_shared<const Images>(read_images(folder));
  } catch (const std::runtime_error& error) {
    throw UsageError(fmt::format("--data {}: {}", folder, error.what()));
  }
  return images;
}

std::int64_t count_replicas(const TrainingConfig& config, const Options& options, const Fault& fault) {
  if (const auto given = config.distributed ? World::from_environment() : std::nullopt) {
    if (options.replicas.value_or(given->size) == given->size) return given->size;
    throw UsageError(
        fmt::format("--replicas {} is not the {} processes of this job; leave it out", *options.replicas, given->size));
  }
  std::int64_t usual = config.distributed ? kDefaultProcesses : kDefaultThreads;
  if (config.mesh.size() > 1) {
    usual *= kDefaultProcesses;
  } else if (!config.mesh.contains(Axis::Stage)) {  // a model may have few parts
    if (config.device.is_cuda() && gpu::count() > 1) usual = gpu::count();
    usual = std::clamp<std::int64_t>(config.batch / config.smallest_shard(), 1, usual);
  }
  return options.replicas.value_or(fault.replicas.value_or(usual));
}

/// As near to a square as can be. The inner axis, whose ranks talk the most, has the fewer.
void size_mesh(TrainingConfig& config) {
  std::int64_t inner = config.replicas;
  if (config.mesh.size() > 1) {
    for (inner = static_cast<std::int64_t>(std::sqrt(config.replicas)); config.replicas % inner != 0;) --inner;
  }
  for (auto& [axis, ranks] : config.mesh) ranks = axis == config.mesh.begin()->first ? inner : config.replicas / inner;
}

/// Where the user has named neither number, a mode that needs more samples than the scenario has does not fit it.
SkipReason why_batch_is_too_small(const Case& made) {
  const TrainingConfig& config = made.config;
  const std::int64_t least =
      config.smallest_shard() * (made.has_replicas && config.replicas == 1 ? 2 : config.shards());
  const bool named = made.options.batch || made.options.replicas || (made.fault != nullptr && made.fault->replicas);
  if (named || config.batch >= least) return std::nullopt;
  return fmt::format("its batch of {} is too small to split; use --batch {} or more", config.batch, least);
}

/// In the order in which they are installed. The reference has none.
std::vector<const StagedMode*> modes_of(const std::string& name) {
  const std::string joined = name.substr(name.find('/') + 1);
  std::vector<const StagedMode*> modes;
  if (joined == "reference") return modes;
  std::istringstream parts(joined + "+");
  for (std::string part; std::getline(parts, part, '+');) {
    const StagedMode* mode =
        &look_up(registry().modes, part, fmt::format("the case '{}' has no known mode '{}'", name, part));
    if (std::ranges::count(modes, mode) > 0) throw UsageError(fmt::format("the case '{}' names {} twice", name, part));
    modes.push_back(mode);
  }
  std::ranges::sort(modes, {}, [](const StagedMode* mode) { return std::tie(mode->reach, mode->name); });
  return modes;
}

SkipReason conflict_among(const std::vector<const StagedMode*>& modes, const std::string& scenario) {
  Named<std::string> owners;
  int axes = 0;
  for (const StagedMode* mode : modes) {
    if (!mode->scenarios.empty() && std::ranges::count(mode->scenarios, scenario) == 0)
      return fmt::format("{} is written for {}", mode->name, fmt::join(mode->scenarios, " and "));
    std::vector<std::string> parts = mode->replaces;
    axes += mode->axis ? 1 : 0;
    if (axes > 2) return "a mesh has at most two axes";
    if (mode->axis ? axes == 1 : mode->reach == Reach::Step) parts.emplace_back("the whole step");
    for (const std::string& part : parts) {
      if (const std::string* owner = owners.find(part))
        return fmt::format("{} and {} each take over {}", *owner, mode->name, part);
      owners.set(part, mode->name);
    }
  }
  return std::nullopt;
}

}  // namespace

const Fault& fault_named(const std::string& name) {
  return look_up(registry().faults, name, fmt::format("there is no fault '{}' for --fault or selftest", name));
}

Case Case::make(const std::string& name, const Options& options) {
  const std::size_t slash = name.find('/');
  const std::string scenario = name.substr(0, slash);
  const auto& describe =
      look_up(registry().scenarios, scenario, fmt::format("the case '{}' has no known scenario", name));

  Case made{.name = name, .options = options, .fault = options.fault.empty() ? nullptr : &fault_named(options.fault)};
  const Fault defaults = made.fault != nullptr ? *made.fault : Fault{};
  TrainingConfig& config = made.config;
  config.size = options.size == "full" ? Size::Full : Size::Small;
  config.scenario = describe(config.size);
  defaults.amend(config.scenario.recipe);
  config.storage = config.arithmetic = precision_of(config.scenario.defaults.dtype);
  config.seed = options.seed;
  config.batch = options.batch.value_or(defaults.batch.value_or(config.scenario.defaults.batch));
  config.members = options.members.value_or(config.scenario.defaults.members);
  config.ensemble = options.members || config.members > 1;
  config.images = images_in(options.data);

  const std::vector<const StagedMode*> modes = modes_of(name);
  for (const StagedMode* mode : modes) {
    config.modes.push_back(mode->name);
    config.features.insert(mode->features.begin(), mode->features.end());
  }
  choose_device(made, std::ranges::any_of(modes, &StagedMode::needs_gpu));
  if (config.device.is_cuda() && gpu::simulated() && std::ranges::any_of(modes, &StagedMode::launches_cuda))
    made.unavailable = "its CUDA kernel needs a real GPU, and this one is simulated";

  for (const StagedMode* mode : modes) {
    if (mode->replicas == Replicas::Processes) config.mesh[mode->axis.value_or(Axis::Replicate)] = 1;
    made.has_replicas = made.has_replicas || mode->replicas != Replicas::None;
  }
  config.distributed = !config.mesh.empty();
  for (const StagedMode* mode : modes) {
    if (mode->replicas != Replicas::None) {
      config.replicas = count_replicas(config, options, defaults);
      size_mesh(config);
    }
    mode->declare(config);
    if (!made.unfit) made.unfit = mode->needs(config);
  }
  if (SkipReason clash = conflict_among(modes, scenario)) made.unfit = std::move(clash);
  if (!made.unfit) made.unfit = why_batch_is_too_small(made);
  config.least_steps = std::max({config.least_steps, defaults.first_step + 1, config.round()});
  if (!options.plant_overflow) config.planted_overflow.reset();
  return made;
}

SkipReason Case::why_mesh_is_unfit() const {
  if (config.mesh.size() < 2) return std::nullopt;
  if (config.mesh.begin()->second == 1) {
    return fmt::format("--replicas {} makes no mesh of two axes for {}; use 4, 6, 8 or another product",
                       config.replicas, name);
  }
  if (config.shards() <= config.batch / config.smallest_shard()) return std::nullopt;
  return fmt::format(
      "--replicas {} splits the batch of {} into {} shards, and each needs {} samples in {}; use a larger --batch",
      config.replicas, config.batch, config.shards(), config.smallest_shard(), name);
}

void Case::validate() const {
  const std::int64_t most = config.batch / config.smallest_shard();
  const char* demand = config.micro_batches == 1 ? "batch norm" : "micro-batches";
  if (most == 0) {
    throw UsageError(fmt::format("--batch {} is too small for the {} in {}; use {} to {}", config.batch, demand,
                                 scenario(), config.smallest_shard(), kLargestBatch));
  }
  if (const SkipReason reason = why_mesh_is_unfit()) throw UsageError(*reason);
  if (config.shards() > config.batch) {
    throw UsageError(fmt::format("--replicas {} is more than the batch of {} in {}; {}", config.replicas, config.batch,
                                 scenario(), use_up_to(most)));
  }
  if (config.shards() > most) {
    throw UsageError(fmt::format(
        "--replicas {} leaves a shard of the batch of {} with under {} samples, too few for the {} in {}; {}",
        config.replicas, config.batch, config.smallest_shard(), demand, scenario(), use_up_to(most)));
  }
}

Case Case::plain() const {
  Options same = options;
  same.fault.clear();
  same.batch = config.batch;
  same.device = c10::DeviceTypeName(config.device.type(), /*lower_case=*/true);
  return make(scenario() + "/reference", same);
}

std::unique_ptr<Training> Case::candidate(const TrainingConfig& variant) const {
  if (variant.modes.empty() && !variant.cuts && options.follow.empty() && options.operator_log.empty())
    return registry().reference(variant);
  if (variant.distributed && variant.group == nullptr) return Ranks::trainer(*this, variant);
  const auto started = [this](const TrainingConfig& how) {
    auto loop = std::make_unique<Loop>(how);
    if (!options.follow.empty()) follow_trace(*loop, options.follow, options.variation);
    for (const std::string& mode : how.modes) registry().modes[mode].install(*loop);
    if (fault != nullptr) fault->inject(*loop);
    loop->start();
    return loop;
  };
  std::unique_ptr<Loop> loop = started(variant);
  if (!options.operator_log.empty() && (variant.group == nullptr || variant.group->rank() == 0)) {
    return with_operator_log(std::move(loop), options.steps - 1, options.operator_log);
  }
  if (variant.cuts && variant.has(Feature::CapturesGraph)) {
    TrainingConfig shipped = variant;
    shipped.cuts = false;
    return with_cuts_of_twin(started(shipped), std::move(loop));
  }
  if (variant.cuts) return with_cuts(std::move(loop));
  return variant.audited ? under_audit(std::move(loop)) : std::move(loop);
}

Settings Case::settings() const {
  std::string device = unavailable ? options.device : c10::DeviceTypeName(config.device.type(), /*lower_case=*/true);
  if (device == "cuda" && gpu::simulated()) device = "simulated";
  return {.seed = config.seed,
          .steps = options.steps,
          .batch = config.batch,
          .members = config.members,
          .replicas = config.replicas,
          .own_devices = std::ssize(config.devices()) == config.replicas,
          .size = options.size,
          .device = device,
          .data = config.images && config.scenario.has.images ? options.data : "synthetic"};
}

std::vector<std::string> Case::flags(std::int64_t steps) const {
  std::vector<std::string> words;
  const Options usual;
  const auto add = [&](const char* flag, const std::string& value, const std::string& unless) {
    if (value != unless) words.insert(words.end(), {flag, value});
  };
  const auto text = [](std::optional<std::int64_t> value) { return value ? std::to_string(*value) : ""; };
  add("--fault", options.fault, usual.fault);
  add("--seed", text(options.seed), "");
  add("--steps", text(steps), "");
  add("--batch", text(options.batch), "");
  add("--replicas", text(config.distributed ? config.replicas : options.replicas), "");
  add("--members", text(options.members), "");
  add("--size", options.size, usual.size);
  add("--device", options.device, usual.device);
  add("--data", options.data, usual.data);
  return words;
}

std::string Case::series() const {
  const TrainingConfig usual =
      make(name, {.size = options.size, .device = options.device, .fault = options.fault}).config;
  std::vector<std::string> words{name};
  const auto add = [&](const char* flag, const auto& value, bool unusual) {
    if (unusual) words.insert(words.end(), {flag, fmt::to_string(value)});
  };
  add("--size", options.size, config.size != Size::Small);
  add("--device", "cuda", config.device.is_cuda());
  add("--batch", config.batch, config.batch != usual.batch);
  add("--members", config.members, config.members != usual.members || config.ensemble != usual.ensemble);
  add("--replicas", config.replicas,
      config.replicas != usual.replicas || (config.distributed && World::from_environment()));
  add("--seed", config.seed, config.seed != usual.seed);
  add("--data", options.data, config.images && config.scenario.has.images);
  add("--fault", options.fault, fault != nullptr);
  return quoted_for_shell(words);
}

std::string Case::replay(std::int64_t steps) const {
  std::vector<std::string> words{"check", name};
  std::ranges::copy(flags(steps), std::back_inserter(words));
  for (const Tolerance& given : options.tolerances) {
    if (!selects(given.cases, name)) continue;
    words.insert(words.end(), {"--tolerance", given.cases, given.keys, fmt::to_string(given.gap), given.reason});
  }
  if (options.learning) {
    words.insert(words.end(), {"--learning", "--seeds", std::to_string(options.seeds), "--learning-steps",
                               std::to_string(options.learning_steps)});
  }
  if (options.max_resolution) words.insert(words.end(), {"--max-resolution", fmt::to_string(*options.max_resolution)});
  if (options.strict) words.emplace_back("--strict");
  return own_command(words);
}

}  // namespace lockstep
