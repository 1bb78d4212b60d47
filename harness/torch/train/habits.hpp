#pragma once

#include <optional>
#include <set>
#include <string>

#include "harness/torch/train/config.hpp"

namespace lockstep {

/// What a scenario does that it need not declare, since a few trial passes show it.
struct Habits {
  bool gathers = false;  ///< it calls Context::all_gather
  bool grows = false;    ///< after_update gives a parameter or a buffer another shape
  bool opaque_optimizer = false;
  bool saves_optimizer = true;
  bool unused_parameters = false;  ///< a trainable one takes no part in the loss of some samples
  bool trains_in_regions = false;
  std::set<std::string> sparse;               ///< the parameters whose gradients are
  std::optional<std::string> draws_on_host;   ///< the operator that does
  std::optional<std::string> shapes_by_data;  ///< an operator whose result has a shape that depends on the data
};

/// Tries one member of the scenario, alone, on the training's device.
Habits habits_of(const TrainingConfig& config);

/// Why the training's modes cannot serve a scenario with these habits, if they cannot.
std::optional<std::string> why_unfit(const TrainingConfig& config, const Habits& habits);

}  // namespace lockstep
