#pragma once

#include <functional>
#include <string>
#include <utility>

#include "harness/torch/train/registry.hpp"

namespace lockstep::needs {

/// Fits where `holds`, and else says that it needs `what`.
inline Needs that(std::function<bool(const TrainingConfig&)> holds, std::string what) {
  return [holds = std::move(holds), what = std::move(what)](const TrainingConfig& config) {
    return holds(config) ? SkipReason() : "it needs " + what;
  };
}

inline Needs both(Needs first, Needs second) {
  return [first = std::move(first), second = std::move(second)](const TrainingConfig& config) {
    const SkipReason unfit = first(config);
    return unfit ? unfit : second(config);
  };
}

inline Needs mode(const std::string& name) {
  return that([name](const TrainingConfig& config) { return std::ranges::count(config.modes, name) > 0; },
              "the mode " + name);
}

inline Needs any_mode() {
  return that([](const TrainingConfig& config) { return !config.modes.empty() && !config.has(Feature::FusesUpdate); },
              "a mode whose stages can be changed");
}

inline Needs replicas() {
  return that([](const TrainingConfig& config) { return config.shards() > 1; },
              "two or more replicas that split the batch");
}

inline Needs trait(bool Traits::* trait, const std::string& what) {
  return that([trait](const TrainingConfig& config) { return config.scenario.has.*trait; }, "a scenario with " + what);
}

inline Needs noise() { return trait(&Traits::noise, "noise in its forward pass (has.noise)"); }

inline Needs ema() {
  return that([](const TrainingConfig& config) { return config.scenario.recipe.ema_decay.has_value(); },
              "a scenario with an EMA");
}

inline Needs clipping() {
  return that([](const TrainingConfig& config) { return config.scenario.recipe.clip_norm.has_value(); },
              "a scenario that clips");
}
inline Needs batch_norm() { return trait(&Traits::batch_norm, "batch norm"); }

}  // namespace lockstep::needs
