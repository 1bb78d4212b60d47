#include "harness/run/case.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <set>
#include <sstream>

#include "harness/audit/audit.hpp"
#include "harness/audit/operator_log.hpp"
#include "harness/data/image_files.hpp"
#include "harness/distributed/group.hpp"
#include "harness/gpu/gpu.hpp"
#include "harness/run/ranks.hpp"
#include "harness/run/recording.hpp"
#include "harness/system/shell.hpp"
#include "harness/system/wording.hpp"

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
  if (options.device == "cpu" && mode_needs_gpu) made.lack = "it needs a GPU, and --device is cpu";
  if (options.device == "cpu" || (options.device.empty() && !mode_needs_gpu)) return;
  if (gpu::count() > 0) {
    made.job.device = at::Device(at::kCUDA, 0);
  } else if (options.device.empty() || options.if_available) {
    made.lack = "it needs a GPU, and " + gpu::why_none();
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

std::int64_t count_replicas(const Job& job, const Options& options, const Fault& fault) {
  if (const auto given = job.distributed ? World::from_environment() : std::nullopt) {
    if (options.replicas.value_or(given->size) == given->size) return given->size;
    throw UsageError(
        fmt::format("--replicas {} is not the {} processes of this job; leave it out", *options.replicas, given->size));
  }
  std::int64_t usual = job.distributed ? kDefaultProcesses : kDefaultThreads;
  if (job.device.is_cuda() && gpu::count() > 1) usual = gpu::count();
  usual = std::clamp<std::int64_t>(job.batch / job.smallest_shard(), 1, usual);
  return options.replicas.value_or(fault.replicas.value_or(usual));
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

Objection objection_among(const std::vector<const StagedMode*>& modes, const std::string& scenario) {
  Named<std::string> owners;
  for (const StagedMode* mode : modes) {
    if (!mode->scenarios.empty() && std::ranges::count(mode->scenarios, scenario) == 0)
      return fmt::format("{} is written for {}", mode->name, fmt::join(mode->scenarios, " and "));
    std::vector<std::string> parts = mode->replaces;
    if (mode->reach == Reach::Step) parts.emplace_back("the whole step");
    for (const std::string& part : parts) {
      if (const std::string* owner = owners.find(part))
        return fmt::format("{} and {} each take over {}", *owner, mode->name, part);
      owners.set(part, mode->name);
    }
  }
  return std::nullopt;
}

}  // namespace

bool selects(const std::string& pattern, const std::string& name) {
  return matches(pattern, name) || matches(pattern + "/*", name);
}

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
  Job& job = made.job;
  job.size = options.size == "full" ? Size::Full : Size::Small;
  job.scenario = describe(job.size);
  defaults.amend(job.scenario.recipe);
  job.storage = job.arithmetic = precision_of(job.scenario.defaults.dtype);
  job.seed = options.seed;
  job.batch = options.batch.value_or(defaults.batch.value_or(job.scenario.defaults.batch));
  job.members = options.members.value_or(job.scenario.defaults.members);
  job.ensemble = options.members || job.members > 1;
  job.images = images_in(options.data);

  const std::vector<const StagedMode*> modes = modes_of(name);
  for (const StagedMode* mode : modes) job.modes.push_back(mode->name);
  choose_device(made, std::ranges::any_of(modes, &StagedMode::needs_gpu));
  if (job.device.is_cuda() && gpu::simulated() && std::ranges::any_of(modes, &StagedMode::launches_cuda))
    made.lack = "its CUDA kernel needs a real GPU, and this one is simulated";

  for (const StagedMode* mode : modes) {
    job.distributed = job.distributed || mode->replicas == Replicas::Processes;
    made.has_replicas = made.has_replicas || mode->replicas != Replicas::None;
    if (mode->replicas != Replicas::None) job.replicas = count_replicas(job, options, defaults);
    mode->declare(job);
    if (!made.objection) made.objection = mode->needs(job);
  }
  if (Objection clash = objection_among(modes, scenario)) made.objection = std::move(clash);
  job.least_steps = std::max(job.least_steps, defaults.first_step + 1);
  if (!options.plant_overflow) job.planted_overflow.reset();
  return made;
}

void Case::validate() const {
  const std::int64_t most = job.batch / job.smallest_shard();
  const char* demand = job.micro_batches == 1 ? "batch norm" : "micro-batches";
  if (most == 0) {
    throw UsageError(fmt::format("--batch {} is too small for the {} in {}; use {} to {}", job.batch, demand,
                                 scenario(), job.smallest_shard(), kLargestBatch));
  }
  if (job.replicas > job.batch) {
    throw UsageError(fmt::format("--replicas {} is more than the batch of {} in {}; {}", job.replicas, job.batch,
                                 scenario(), use_up_to(most)));
  }
  if (job.replicas > most) {
    throw UsageError(fmt::format(
        "--replicas {} leaves a shard of the batch of {} with under {} samples, too few for the {} in {}; {}",
        job.replicas, job.batch, job.smallest_shard(), demand, scenario(), use_up_to(most)));
  }
}

Case Case::plain() const {
  Options same = options;
  same.fault.clear();
  same.batch = job.batch;
  same.device = c10::DeviceTypeName(job.device.type(), /*lower_case=*/true);
  return make(scenario() + "/reference", same);
}

std::unique_ptr<Trainer> Case::candidate(const Job& variant) const {
  if (variant.modes.empty() && options.follow.empty() && options.operator_log.empty())
    return registry().reference(variant);
  if (variant.distributed && variant.group == nullptr) return Ranks::trainer(*this, variant);
  auto loop = std::make_unique<Loop>(variant);
  if (!options.follow.empty()) follow_trace(*loop, options.follow);
  for (const std::string& mode : variant.modes) registry().modes[mode].install(*loop);
  if (fault != nullptr) fault->inject(*loop);
  loop->start();
  if (!options.operator_log.empty() && (variant.group == nullptr || variant.group->rank() == 0)) {
    return with_operator_log(std::move(loop), options.steps - 1, options.operator_log);
  }
  return variant.audited ? under_audit(std::move(loop)) : std::move(loop);
}

Settings Case::settings() const {
  std::string device = lack ? options.device : c10::DeviceTypeName(job.device.type(), /*lower_case=*/true);
  if (device == "cuda" && gpu::simulated()) device = "simulated";
  return {.seed = job.seed,
          .steps = options.steps,
          .batch = job.batch,
          .members = job.members,
          .replicas = job.replicas,
          .own_devices = std::ssize(job.devices()) == job.replicas,
          .size = options.size,
          .device = device,
          .data = job.images && job.scenario.has.images ? options.data : "synthetic"};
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
  add("--replicas", text(job.distributed ? job.replicas : options.replicas), "");
  add("--members", text(options.members), "");
  add("--size", options.size, usual.size);
  add("--device", options.device, usual.device);
  add("--data", options.data, usual.data);
  return words;
}

std::string Case::series() const {
  const Job usual = make(name, {.size = options.size, .device = options.device, .fault = options.fault}).job;
  std::vector<std::string> words{name};
  const auto add = [&](const char* flag, const auto& value, bool unusual) {
    if (unusual) words.insert(words.end(), {flag, fmt::to_string(value)});
  };
  add("--size", options.size, job.size != Size::Small);
  add("--device", "cuda", job.device.is_cuda());
  add("--batch", job.batch, job.batch != usual.batch);
  add("--members", job.members, job.members != usual.members || job.ensemble != usual.ensemble);
  add("--replicas", job.replicas, job.replicas != usual.replicas || (job.distributed && World::from_environment()));
  add("--seed", job.seed, job.seed != usual.seed);
  add("--data", options.data, job.images && job.scenario.has.images);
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
  if (options.strict) words.emplace_back("--strict");
  return own_command(words);
}

}  // namespace lockstep
