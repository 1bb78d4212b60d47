#pragma once

#include <functional>
#include <string>
#include <utility>

#include "harness/train/registry.hpp"

namespace lockstep::needs {

/// Fits where `holds`, and else says that it needs `what`.
inline Needs that(std::function<bool(const Job&)> holds, std::string what) {
  return [holds = std::move(holds), what = std::move(what)](const Job& job) {
    return holds(job) ? Objection() : "it needs " + what;
  };
}

inline Needs both(Needs first, Needs second) {
  return [first = std::move(first), second = std::move(second)](const Job& job) {
    const Objection objection = first(job);
    return objection ? objection : second(job);
  };
}

inline Needs mode(const std::string& name) {
  return that([name](const Job& job) { return job.uses(name); }, "the mode " + name);
}

inline Needs any_mode() {
  return that([](const Job& job) { return !job.modes.empty() && !job.uses("kernel"); },
              "a mode whose stages can be changed");
}

inline Needs replicas() {
  return that([](const Job& job) { return job.replicas > 1 && job.splits_batch; },
              "two or more replicas that split the batch");
}

inline Needs trait(bool Traits::* trait, const std::string& what) {
  return that([trait](const Job& job) { return job.scenario.has.*trait; }, "a scenario with " + what);
}

inline Needs noise() { return trait(&Traits::noise, "noise in its forward pass (has.noise)"); }

inline Needs ema() {
  return that([](const Job& job) { return job.scenario.recipe.ema_decay.has_value(); }, "a scenario with an EMA");
}

inline Needs clipping() {
  return that([](const Job& job) { return job.scenario.recipe.clip_norm.has_value(); }, "a scenario that clips");
}
inline Needs batch_norm() { return trait(&Traits::batch_norm, "batch norm"); }

}  // namespace lockstep::needs
