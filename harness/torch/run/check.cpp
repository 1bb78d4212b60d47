#include "harness/torch/run/check.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>

#include "harness/core/engine/checks.hpp"
#include "harness/core/engine/waivers.hpp"
#include "harness/core/judge/gap.hpp"
#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/gpu/links.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/train/habits.hpp"
#include "harness/torch/train/records.hpp"
#include "harness/torch/train/stock_draws.hpp"
#include "harness/torch/train/vetting.hpp"

namespace lockstep {
namespace {

/// How far the reference that knows the contract is from the plain one, at step 0.
Departure measure_departure(const TrainingConfig& config) {
  const auto first_step = [&](const Contract& contract) {
    TrainingConfig variant = config;
    variant.storage = Precision::Float64;
    variant.contract = contract;
    const Tensors step = registry().reference(variant)->step();
    return std::pair{as_record(step.under("grad/")), as_record({{"loss", step["loss"]}})};
  };
  const auto [plain_gradients, plain_loss] = first_step({});
  const auto [gradients, loss] = first_step(config.contract);
  Gap whole;
  for (const auto& [name, gradient] : plain_gradients) {
    if (const Array* other = gradients.find(name)) whole += measure(gradient, *other);
  }
  return {.what = fmt::format("batch norm sees each of {} parts of the batch alone",
                              config.contract.batch_norm_shards * config.contract.batch_norm_micro_batches),
          .gradient = whole.relative(),
          .loss = measure(plain_loss["loss"], loss["loss"]).relative()};
}

/// Free runs never turn a divergence into anything else.
void add_learning(const LiveCheck& check, CaseResult& result) {
  const Learning& learning =
      result.learning.emplace(check_learning(check.config, check.make_candidate, *check.learning, check.progress));
  if (result.finding || learning.answer == Learning::Answer::Same) return;
  result.resolution.reset();
  if (learning.answer == Learning::Answer::Worse) {
    result.verdict = Verdict::Diverged;
    result.finding = {.step = check.learning->steps - 1,
                      .tensor = "loss",
                      .phase = "in free runs",
                      .evidence = {learning.explanation},
                      .advice =
                          "No single step is provably wrong. Look at what the mode declares or rounds: batch norm over "
                          "fewer samples, skipped steps, a narrower format."};
  } else if (passes(result.verdict)) {
    withdraw(
        result, Verdict::Inconclusive,
        "Every step agrees with the reference, but the free runs show neither that the mode learns the same nor that "
        "it learns worse.");
  }
}

void run_live(LiveCheck& check, CaseResult& result) {
  const StockDraws draws = find_stock_draws(check.config);
  if (const SkipReason unfit = why_model_is_unfit(check.config, draws))
    return withdraw(result, Verdict::Skipped, *unfit);
  if (draws.unkeyed) {
    return withdraw(result, Verdict::Inconclusive,
                    fmt::format("The model draws from LibTorch's global generator through {}, so the two sides cannot "
                                "get the same noise. Draw from the Context. "
                                "If that is a recurrent layer on packed sequences, set its dropout to 0, and put a "
                                "Dropout module between separate layers.",
                                *draws.unkeyed));
  }
  check.config.stock_draws = draws.axes;
  {
    LiveSource source(check.config, check.make_candidate, check.progress);
    result = run_checks({.reference = &source,
                         .candidate = &source,
                         .setup = check.config.setup(),
                         .steps = check.steps,
                         .tolerances = check.tolerances,
                         .aftermath = check.aftermath,
                         .progress = check.progress});
    if (check.config.contract != Contract{} && !result.finding) {
      result.departure = measure_departure(check.config);
      if (result.verdict == Verdict::Identical) result.verdict = Verdict::Equivalent;
    }
    std::ranges::move(source.notes(), std::back_inserter(result.notes));
  }
  if (!draws.axes.empty())
    result.notes.insert(result.notes.begin(), "LibTorch's own random operators were given keyed noise, on both sides.");
  if (check.learning) add_learning(check, result);
}

/// The user's own code is there to be judged, so a kernel that it lacks is an error.
bool is_from_own_mode(const std::exception& error) {
  return message_of(error).find("in the mode ") != std::string::npos;
}

LiveCheck check_of(const Case& chosen, const MakeCandidate& make_candidate, const Progress& progress) {
  const Options& options = chosen.options;
  LiveCheck check{.config = chosen.config,
                  .make_candidate = make_candidate,
                  .steps = options.steps,
                  .strict = options.strict,
                  .tolerances = tolerances_for(chosen.name, options),
                  .aftermath = options.aftermath,
                  .progress = [&](const std::string& doing) { progress(chosen.name + ": " + doing); }};
  if (options.learning) check.learning = {.seeds = options.seeds, .steps = options.learning_steps};
  return check;
}

std::optional<std::string> describe_placement(const TrainingConfig& config, const Settings& settings) {
  if (config.replicas == 1 && !config.distributed) return std::nullopt;
  const std::string mesh = config.mesh.size() > 1 ? fmt::format(" in a {} x {} mesh", config.mesh.rbegin()->second,
                                                                config.mesh.begin()->second)
                                                  : "";
  const std::string who = config.distributed
                              ? fmt::format("{} processes{} over {}", config.replicas, mesh, settings.backend)
                              : fmt::format("{} threads", config.replicas);
  if (config.replicas == 1)
    return fmt::format("One rank ran over {}, so nothing crossed between devices.", settings.backend);
  const char* gpu = gpu::simulated() ? "simulated GPU" : "GPU";
  if (settings.own_devices) return fmt::format("The replicas were {}, each with a {} of its own.", who, gpu);
  if (config.device.is_cpu())
    return fmt::format("The replicas were {}, with no devices of their own: they shared the CPU.", who);
  return fmt::format("The replicas were {}, with no devices of their own: they shared a {}{}.", who, gpu,
                     config.distributed ? ", which NCCL does not allow. --replicas 1 runs over NCCL" : "");
}

}  // namespace

SkipReason why_model_is_unfit(const TrainingConfig& config, const StockDraws& draws) {
  if (config.modes.empty()) return std::nullopt;
  Habits habits = habits_of(config);
  habits.draws_on_host = draws.on_host;
  SkipReason reason = why_unfit(config, habits);
  for (const std::string& mode : config.modes)
    reason = reason ? reason : registry().modes[mode].needs_of_the_model(config);
  return reason;
}

CaseResult check_live(LiveCheck check) {
  const auto start = std::chrono::steady_clock::now();
  CaseResult result;
  const Contract declared = check.config.contract;
  if (check.strict) check.config.contract = {};
  bool vetted = false;
  try {
    vet_scenario(check.config);
    vetted = true;
    run_live(check, result);
  } catch (const std::exception& error) {
    if (result.finding) {
      result.notes.push_back("A later check failed: " + message_of(error));
    } else if (const auto kernel =
                   vetted && !is_from_own_mode(error) ? missing_kernel(message_of(error)) : std::nullopt) {
      withdraw(result, Verdict::Skipped, "LibTorch lacks a kernel for this mode: " + *kernel);
    } else {
      withdraw(result, Verdict::Error, message_of(error));
    }
    if (vetted && result.reason.starts_with("in the mode") && result.reason.find("Double") != std::string::npos) {
      result.notes.emplace_back(
          "If the mode is not meant to run in float64, give it `.has_float64 = false`, and it is judged in its own "
          "format.");
    }
    if (vetted && !check.config.modes.empty() && result.reason.starts_with("in the scenario's forward pass"))
      result.notes.emplace_back(
          "It does run plainly. If it is not meant for this mode, name the others in defaults.modes.");
  }
  if (result.finding && declared != check.config.contract)
    result.notes.emplace_back("The mode declares a difference from plain training, which --strict does not allow.");
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return result;
}

CaseResult check_case(const Case& chosen, const Progress& progress) {
  const SkipReason reason = chosen.skip_reason();
  CaseResult result{.verdict = Verdict::Skipped, .reason = reason.value_or("")};
  Settings settings = chosen.settings();
  bool placed = false;
  const auto make_candidate = [&](const TrainingConfig& config) {
    if (!placed && config.device.is_cuda() && config.replicas > 1) {
      TrainingConfig on_this_machine = config;
      on_this_machine.distributed = false;
      gpu::prove_copies(on_this_machine.devices());
    }
    std::unique_ptr<Training> candidate = chosen.candidate(config);
    if (const auto placement = candidate->transport()) {
      settings.backend = placement->backend;
      settings.own_devices = placement->own_devices;
    }
    placed = true;
    return candidate;
  };
  if (!reason) {
    result = check_live(check_of(chosen, make_candidate, progress));
  }
  if (const auto placement = describe_placement(chosen.config, settings); placed && placement)
    result.notes.push_back(*placement);
  if (!reason && chosen.config.device.is_cuda() && gpu::simulated())
    result.notes.emplace_back("This ran on a simulated GPU, in host memory. It says nothing of a real one's kernels.");
  if (chosen.config.images && !chosen.config.scenario.has.images) {
    result.notes.emplace_back("This scenario takes no images, so --data did not apply.");
  }
  result.name = chosen.name;
  result.fault = chosen.options.fault;
  result.settings = settings;
  result.replay = chosen.replay(std::min(result.finding ? result.finding->step + 1 : kMostSteps, chosen.options.steps));
  return result;
}

Expectation expectation_of(const Fault& fault, const CaseResult& result) {
  if (fault.harmless()) return {.what = "a pass", .met = passes(result.verdict)};
  std::vector<std::string_view> causes;
  for (const Cause cause : fault.causes) causes.push_back(id_of(cause));
  const auto& finding = result.finding;
  return {.what = fmt::format("{} at step {}", fmt::join(causes, " or "), fault.first_step),
          .met = finding && finding->step == fault.first_step &&
                 std::ranges::find(fault.causes, finding->cause) != fault.causes.end()};
}

}  // namespace lockstep
