#include "harness/core/calls/contract.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/core/judge/gap.hpp"

namespace lockstep {
namespace {

Finding breach(const std::string& key, Cause cause, std::string evidence, std::string advice = "") {
  return {.tensor = key,
          .phase = kind_of(key) == Kind::Gradient ? "in the backward pass" : "in the forward pass",
          .cause = cause,
          .evidence = {std::move(evidence)},
          .advice = std::move(advice)};
}

Finding missing(const std::string& key, const CallTrial& trial) {
  if (kind_of(key) == Kind::Output) {
    return breach(key, Cause::ForwardDiffers, fmt::format("The candidate returns no {}.", key),
                  "Return the same results from both sides, in the same order or under the same names.");
  }
  const std::vector<std::string> detached = trial.facts.at("detached");
  return breach(key, Cause::MissingGradient,
                fmt::format("{} has a gradient in the reference, and none in the candidate.{}", Key::parse(key).name,
                            detached.empty() ? "" : fmt::format(" The output '{}' has no graph there.", detached[0])),
                "Look for a kernel that is called outside an autograd function, or a backward pass that returns None. "
                "If the candidate is for inference alone, call diff_call under torch.no_grad().");
}

std::optional<Finding> breach_at(const std::string& key, const Array& own, const CallTrial& trial) {
  const Array* theirs = trial.candidate.find(key);
  if (theirs == nullptr) {
    const bool matters = kind_of(key) == Kind::Output || measure(own, own).reference() > 0;
    return matters ? std::optional(missing(key, trial)) : std::nullopt;
  }
  if (theirs->shape != own.shape) {
    return breach(key, Cause::ForwardDiffers,
                  fmt::format("{} has the shape [{}], and [{}] in the reference.", key, fmt::join(theirs->shape, ", "),
                              fmt::join(own.shape, ", ")));
  }
  // The rules for rounding find a NaN where the reference is finite, and pass over the places where that is not.
  const Array* truth = trial.truth.find(key);
  if (own.size() == 0 || measure(own, *theirs).non_finite_in_reference == 0) return std::nullopt;
  if (truth != nullptr && truth->shape == own.shape && measure(*truth, *theirs).non_finite_in_reference == 0)
    return std::nullopt;
  return breach(key, Cause::NonFinite,
                fmt::format("{} has NaN or infinity in the reference, and not alike in the candidate.", key),
                "Look for a mask or a NaN that the candidate replaces by a number. If that is meant, do it in the "
                "reference too.");
}

}  // namespace

std::optional<Finding> breach_in(const CallTrial& trial) {
  if (const std::vector<std::string> spoilt = trial.facts.at("spoilt"); !spoilt.empty()) {
    return breach(
        "output/" + spoilt.front(), Cause::StaleState,
        fmt::format("This call has overwritten the output '{}' of the call before.", spoilt.front()),
        "Return new memory from each call. If the caller is meant to copy it, do that in the function that you pass.");
  }
  for (const nlohmann::json& count : trial.facts.at("counts")) {
    if (count.at("wrong") == 0) continue;
    return breach(count.at("key"), Cause::ForwardDiffers,
                  fmt::format("{} of {} elements of {} differ as no rounding of the arguments explains. {}.",
                              count["wrong"].get<std::int64_t>(), count.at("elements").get<std::int64_t>(),
                              count["key"].get<std::string>(), count.at("first").get<std::string>()));
  }
  for (const auto& [key, own] : trial.own) {
    if (std::optional<Finding> found = breach_at(key, own, trial)) return found;
  }
  for (const auto& [key, theirs] : trial.candidate) {
    if (kind_of(key) == Kind::Gradient && trial.own.find(key) == nullptr && measure(theirs, theirs).reference() > 0) {
      return breach(key, Cause::MissingGradient,
                    fmt::format("{} has a gradient in the candidate, and none in the reference.", Key::parse(key).name),
                    "Look for a frozen parameter that a copy made trainable, or a stop-gradient that was lost.");
    }
  }
  for (const auto& [name, with] : trial.facts.at("overwritten").items()) {
    if (with != "other") continue;
    return breach("input/" + name, Cause::ForwardDiffers,
                  fmt::format("The candidate overwrites its argument {}, and the reference does not.", name),
                  "Look for an operator that works in place, or an argument that is used as scratch memory.");
  }
  return std::nullopt;
}

bool defeats_the_reference(const CallTrial& trial) {
  return std::ranges::any_of(trial.own, [&](const auto& item) {
    const Array* truth = trial.truth.find(item.first);
    if (truth == nullptr || truth->shape != item.second.shape || truth->size() == 0) return false;
    const Gap gap = measure(*truth, item.second);
    return gap.non_finite_in_reference + gap.non_finite_in_candidate + gap.nan_on_both_sides > 0;
  });
}

std::vector<Unjudged> omissions_in(const CallTrial& trial) {
  std::vector<Unjudged> entries;
  for (const auto& [name, with] : trial.facts.at("overwritten").items()) {
    if (with == "result") {
      entries.push_back(
          {Omission::Arguments, name,
           "the candidate writes its result over that argument, which is right only if no caller uses it again"});
    }
  }
  for (const std::string& name : trial.facts.at("unpaired").get<std::vector<std::string>>()) {
    entries.push_back(
        {Omission::Parameters, name,
         "the other side has no parameter of that name or with those values, so its gradient was not compared"});
  }
  for (const nlohmann::json& count : trial.facts.at("counts")) {
    if (count.at("differ") > 0)
      entries.push_back({Omission::Flips, count.at("key"), "some whole numbers differ, where rounding can flip them"});
  }
  for (const auto& item : trial.candidate) {
    if (kind_of(item.first) == Kind::Output && trial.own.find(item.first) == nullptr)
      entries.push_back({Omission::Tensors, item.first, "the reference does not return that"});
  }
  for (const std::string& key : trial.facts.at("unmatched").get<std::vector<std::string>>())
    entries.push_back({Omission::Tensors, key, "the candidate keeps nothing of that name and shape"});
  if (!trial.facts.at("has_float64"))
    entries.push_back({Omission::Rounded, "the truth", "the reference fails in float64, so float32 took its place"});
  return entries;
}

std::vector<std::string> notes_on(const CallTrial& trial) {
  std::vector<std::string> notes;
  for (const auto& [name, with] : trial.facts.at("overwritten").items()) {
    if (with == "gradient")
      notes.push_back(fmt::format("The candidate overwrites its argument {} with a gradient.", name));
  }
  if (trial.facts.at("spends_gradients")) {
    notes.emplace_back(
        "The candidate overwrites the gradient that it gets. That is right only where no other branch gets the same "
        "tensor, as a residual does.");
  }
  for (const auto& [name, own, theirs] : trial.facts.at("dtypes").get<std::vector<std::array<std::string, 3>>>())
    notes.push_back(fmt::format("The output '{}' is {}, and {} in the reference.", name, theirs, own));
  return notes;
}

}  // namespace lockstep
