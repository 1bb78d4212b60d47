#include "harness/torch/train/registry.hpp"

#include <fmt/format.h>
#include <torch/nn/modules/batchnorm.h>

#include <lockstep/scripted.hpp>
#include <regex>
#include <stdexcept>

#include "harness/torch/train/errors.hpp"
#include "harness/torch/train/kept_generator.hpp"

namespace lockstep {
namespace {

/// This runs before main, where an exception would abort the program.
template <class Entry>
void add(Named<Entry>& entries, const std::string& name, Entry entry) {
  static const std::regex kName(R"(\w[\w.-]*)");
  if (!std::regex_match(name, kName) || name == "reference") {
    registry().mistake =
        "'" + name + "' cannot be registered; use letters, digits, '_', '.' and '-', and not 'reference'";
  } else if (entries.find(name) != nullptr) {
    registry().mistake = "'" + name + "' is registered twice";
  } else {
    entries.set(name, std::move(entry));
  }
}

bool has_batch_norm_modules(const detail::AnyScenario& scenario) {
  const KeptGenerator generator;
  const std::shared_ptr<torch::nn::Module> model = scenario.model ? scenario.model() : nullptr;
  return model && std::ranges::any_of(model->modules(), [](const std::shared_ptr<torch::nn::Module>& module) {
           return module->as<torch::nn::BatchNorm1d>() || module->as<torch::nn::BatchNorm2d>() ||
                  module->as<torch::nn::BatchNorm3d>() ||
                  (module->as<Scripted>() && module->name().starts_with("BatchNorm"));
         });
}

void vet_defaults(const Defaults& defaults) {
  if (std::min({defaults.batch, defaults.samples, defaults.members}) < 1 || defaults.batch > kLargestBatch ||
      defaults.samples > kMostSamples || defaults.members > kMostMembers) {
    throw std::runtime_error(fmt::format(".batch must be 1 to {}, .samples 1 to {} and .members 1 to {}", kLargestBatch,
                                         kMostSamples, kMostMembers));
  }
  if (defaults.dtype != at::kFloat && defaults.dtype != at::kBFloat16 && defaults.dtype != at::kDouble)
    throw std::runtime_error(".dtype must be float32, bfloat16 or float64");
  for (const std::string& mode : defaults.modes) {
    if (registry().modes.find(mode) == nullptr) throw std::runtime_error(".modes has '" + mode + "', which is no mode");
  }
}

/// A scenario that cannot be described has cases all the same. They fail, and the others run.
detail::AnyScenario described(const std::function<detail::AnyScenario(Size)>& describe, Size size) {
  try {
    detail::AnyScenario scenario = describe(size);
    vet_defaults(scenario.defaults);
    for (const Turn& turn : scenario.recipe.turns) {
      if (turn.steps < 1 || turn.steps > kMostSteps || turn.trains.empty())
        throw std::runtime_error(fmt::format("each turn needs .trains, and 1 to {} .steps", kMostSteps));
    }
    scenario.has.batch_norm =
        scenario.has.batch_norm || has_batch_norm_modules(size == Size::Small ? scenario : describe(Size::Small));
    scenario.model = blamed(scenario.model, "the scenario's model");
    scenario.batch = blamed(scenario.batch, "the scenario's batch");
    scenario.loss = blamed(scenario.loss, "the scenario's forward pass");
    scenario.weight = blamed(scenario.weight, "the scenario's weight");
    scenario.initialize = blamed(scenario.initialize, "the scenario's initialize");
    scenario.after_update = blamed(scenario.after_update, "the scenario's after_update");
    return scenario;
  } catch (...) {
    const std::function<std::shared_ptr<torch::nn::Module>()> fail =
        [error = std::current_exception()]() -> std::shared_ptr<torch::nn::Module> { std::rethrow_exception(error); };
    return {.model = blamed(fail, "the scenario's set-up")};
  }
}

}  // namespace

SkipReason Registry::first_mistake() const {
  if (!mistake.empty()) return mistake;
  const auto is_known = [&](const std::string& name) { return scenarios.find(name) != nullptr; };
  for (const auto& [name, mode] : modes) {
    if (!mode.scenarios.empty() && std::ranges::none_of(mode.scenarios, is_known))
      return fmt::format("the mode {} is written for '{}', which is no scenario of this program", name,
                         mode.scenarios.front());
  }
  return std::nullopt;
}

Registry& registry() {
  static Registry all;
  return all;
}

void detail::add_scenario(const std::string& name, const std::function<AnyScenario(Size)>& describe) {
  const auto known = std::make_shared<std::map<Size, AnyScenario>>();
  add<std::function<AnyScenario(Size)>>(registry().scenarios, name, [describe, known](Size size) {
    if (!known->contains(size)) known->emplace(size, described(describe, size));
    return known->at(size);
  });
}

bool add_mode(const StagedMode& mode) {
  add(registry().modes, mode.name, mode);
  return true;
}

bool add_combinations(const std::vector<std::string>& cases) {
  registry().combinations.insert(registry().combinations.end(), cases.begin(), cases.end());
  return true;
}

bool add_faults(const std::vector<Fault>& faults) {
  for (const Fault& fault : faults) add(registry().faults, fault.name, fault);
  return true;
}

}  // namespace lockstep
