#include "harness/torch/run/check.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>

#include "harness/core/judge/gap.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/trace/key.hpp"
#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/gpu/links.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/records.hpp"
#include "harness/torch/run/waivers.hpp"
#include "harness/torch/train/stock_draws.hpp"
#include "harness/torch/train/thread_count.hpp"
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

/// The earliest finding. Within a step a wrong kernel explains all else, then a run that does not repeat; after those
/// the earlier phase wins, and then the sharper check.
const Finding* first_finding(const std::vector<Judgement>& checks) {
  const auto order = [](const Finding& finding) {
    const bool kernel = finding.cause == Cause::KernelError;
    return std::tuple{finding.step, !kernel, finding.cause != Cause::NotRepeatable,
                      kernel ? Kind::Input : kind_of(finding.tensor)};
  };
  const Finding* first = nullptr;
  for (const Judgement& check : checks) {
    if (check.finding && (first == nullptr || order(*check.finding) < order(*first))) first = &*check.finding;
  }
  return first;
}

void conclude(const Trial& trial, CaseResult& result) {
  const TrainingConfig& config = trial.config;
  const std::vector<Judgement>& checks = result.checks;
  if (const Finding* finding = first_finding(checks)) {
    result.verdict = Verdict::Diverged;
    result.finding = *finding;
    // The audit knows operators and no tensors. Another check may have seen where the damage shows.
    for (const Judgement& check : checks) {
      const bool same_step = check.finding && check.finding->step == finding->step;
      if (same_step && result.finding->tensor.starts_with("kernel/")) result.finding->tensor = check.finding->tensor;
      if (same_step && result.finding->map.steps.empty()) result.finding->map = check.finding->map;
    }
    return;
  }
  result.verdict = Verdict::Inconclusive;
  if (const auto open = std::ranges::find(checks, Verdict::Inconclusive, &Judgement::verdict); open != checks.end()) {
    result.reason = open->reason;
    return;
  }
  if (const auto reason = config.stops_short(trial.steps)) {
    result.reason = *reason;
    return;
  }
  const std::optional<double> resolution = checks.front().resolution;
  if (!resolution || *resolution >= tolerance::kCoarsestResolution) {
    result.reason =
        "Rounding alone could hide an error as large as the gradient. Keep the model in the format of its "
        "weights, or try a larger --batch.";
    return;
  }
  // Float64 says nothing of a mode that only changes the arithmetic.
  result.resolution = resolution;
  if (config.arithmetic > config.storage) {
    result.resolution =
        std::min(checks.at(1).resolution.value_or(INFINITY), checks.at(2).resolution.value_or(INFINITY));
  }
  const bool identical = !result.departure && std::ranges::all_of(checks, [](const Judgement& check) {
    return check.verdict == Verdict::Identical || check.check == kKernelCheck;
  });
  result.verdict = identical ? Verdict::Identical : Verdict::Equivalent;
}

/// Gradients that agree with the plain code's in the same format, from bit-equal forward passes, are as far from the
/// wider format's as rounding has made them.
void settle_open_gradients(Judgement& end_to_end, const Judgement& backward, Trial& trial) {
  if (!end_to_end.only_open || !passes(backward.verdict)) return;
  withdraw(end_to_end, Verdict::Equivalent, "");
  trial.notes.push_back(fmt::format(
      "Rounding to {} changes some gradients beyond recognition, as it does with few samples in a batch norm. The "
      "reference under the same rounding has the same gradients.",
      name_of(trial.config.arithmetic)));
}

void run_each_check(Trial& trial, CaseResult& result) {
  const Determinism determinism;
  const auto add = [&](Judgement check) {
    // Later checks matter only if they part earlier, or at the same step for a better reason.
    if (check.finding) trial.steps = check.finding->step + 1;
    trial.parted = trial.parted || check.finding;
    result.checks.push_back(std::move(check));
  };
  {
    // A narrow model runs faster on one thread. The other checks keep the threads that production has.
    const ThreadCount threads(trial.config.size == Size::Small ? 1 : at::get_num_threads());
    add(check_in_lockstep(trial, Question::Logic));
  }
  add(check_in_lockstep(trial, Question::EndToEnd));
  if (trial.config.arithmetic > trial.config.storage) {
    add(check_in_lockstep(trial, Question::Backward));
    settle_open_gradients(result.checks.at(1), result.checks.at(2), trial);
  }
  if (!trial.config.modes.empty()) add(check_kernels(trial));

  add(check_repeatability(trial, determinism));

  if (trial.config.contract != Contract{} && first_finding(result.checks) == nullptr) {
    result.departure = measure_departure(trial.config);
  }
  for (const std::string& warning : determinism.warnings()) trial.notes.push_back("LibTorch warns: " + warning);
}

/// False if the model draws in a way that the two sides cannot share.
bool key_stock_draws(Trial& trial, CaseResult& result) {
  const StockDraws found = find_stock_draws(trial.config);
  if (found.unkeyed) {
    result.verdict = Verdict::Inconclusive;
    result.reason = fmt::format(
        "The model draws from LibTorch's global generator through {}, so the two sides cannot get the same noise. Draw "
        "from the Context, or through dropout, rand or randn. If that is a layer with a dropout option, as a recurrent "
        "one is, set the option to 0 and put a Dropout module after it.",
        *found.unkeyed);
    return false;
  }
  trial.config.stock_draws = found.axes;
  if (!found.axes.empty())
    trial.notes.emplace_back("LibTorch's own dropout, rand and randn were given keyed noise, on both sides.");
  return true;
}

/// Free runs never turn a divergence into anything else.
void add_learning(const Trial& trial, CaseResult& result) {
  const Determinism determinism;
  const Learning& learning = result.learning.emplace(check_learning(trial, *trial.learning));
  if (result.finding || learning.answer == Learning::Answer::Same) return;
  result.resolution.reset();
  if (learning.answer == Learning::Answer::Worse) {
    result.verdict = Verdict::Diverged;
    result.finding = {.step = trial.learning->steps - 1,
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

Trial trial_of(const Case& chosen, const MakeCandidate& make_candidate, const Progress& progress) {
  const Options& options = chosen.options;
  Trial trial{.config = chosen.config,
              .make_candidate = make_candidate,
              .steps = options.steps,
              .overrides = overrides_for(chosen.name, options),
              .progress = [&](const std::string& doing) { progress(chosen.name + ": " + doing); },
              .aftermath = options.aftermath};
  if (options.learning) trial.learning = {.seeds = options.seeds, .steps = options.learning_steps};
  return trial;
}

std::optional<std::string> describe_placement(const TrainingConfig& config, const Settings& settings) {
  if (config.replicas == 1 && !config.distributed) return std::nullopt;
  const std::string who = config.distributed ? fmt::format("{} processes over {}", config.replicas, settings.backend)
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

CaseResult run_checks(Trial trial, bool strict) {
  const auto start = std::chrono::steady_clock::now();
  CaseResult result;
  const Contract declared = trial.config.contract;
  if (strict) trial.config.contract = {};
  bool vetted = false;
  try {
    vet_scenario(trial.config);
    vetted = true;
    if (key_stock_draws(trial, result)) {
      run_each_check(trial, result);
      conclude(trial, result);
      if (trial.learning) add_learning(trial, result);
    }
  } catch (const std::exception& error) {
    // A divergence that was already proved stands, whatever it broke later.
    if (first_finding(result.checks) != nullptr) {
      conclude(trial, result);
      trial.notes.push_back("A later check failed: " + message_of(error));
    } else {
      result.verdict = Verdict::Error;
      result.reason = message_of(error);
      if (vetted && !trial.config.modes.empty() && result.reason.starts_with("in the scenario's forward pass")) {
        trial.notes.emplace_back(
            "It does run plainly. If LibTorch lacks a kernel for this model in this mode, name the other modes in "
            "defaults.modes.");
      }
    }
  }
  if (result.finding && declared != trial.config.contract) {
    trial.notes.emplace_back("The mode declares a difference from plain training, which --strict does not allow.");
  }
  result.notes = std::move(trial.notes);
  result.overhead_seconds = trial.overhead_seconds;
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
    if (const auto placement = candidate->placement()) {
      settings.backend = placement->backend;
      settings.own_devices = placement->own_devices;
    }
    placed = true;
    return candidate;
  };
  if (!reason) {
    result = run_checks(trial_of(chosen, make_candidate, progress), chosen.options.strict);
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
