#include "harness/run/check.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <chrono>

#include "harness/gpu/links.hpp"
#include "harness/judge/gap.hpp"
#include "harness/judge/tolerance.hpp"
#include "harness/run/kernel_choice.hpp"
#include "harness/run/records.hpp"
#include "harness/train/thread_count.hpp"

namespace lockstep {
namespace {

/// How far the reference that knows the contract is from the plain one, at step 0.
Departure measure_departure(const Job& job) {
  const auto first_step = [&](const Contract& contract) {
    Job variant = job;
    variant.storage = Precision::Float64;
    variant.contract = contract;
    const Tensors step = registry().reference(variant)->step();
    return std::pair{as_record(step.under("grad/")), as_record({{"loss", step["loss"]}})};
  };
  const auto [plain_gradients, plain_loss] = first_step({});
  const auto [gradients, loss] = first_step(job.contract);
  Gap whole;
  for (const auto& [name, gradient] : plain_gradients) {
    if (const Array* other = gradients.find(name)) whole += measure(gradient, *other);
  }
  return {.what = fmt::format("batch norm sees each of {} shards alone", job.contract.batch_norm_shards),
          .gradient = whole.relative(),
          .loss = measure(plain_loss["loss"], loss["loss"]).relative()};
}

/// The earliest finding. Within a step, a run that does not repeat explains all else, and then the sharper check wins.
const Finding* first_finding(const std::vector<Judgement>& checks) {
  const auto order = [](const Finding& finding) {
    return std::pair{finding.step, finding.cause != Cause::NotRepeatable};
  };
  const Finding* first = nullptr;
  for (const Judgement& check : checks) {
    if (check.finding && (first == nullptr || order(*check.finding) < order(*first))) first = &*check.finding;
  }
  return first;
}

void conclude(const Job& job, CaseResult& result) {
  const std::vector<Judgement>& checks = result.checks;
  if (const Finding* finding = first_finding(checks)) {
    result.verdict = Verdict::Diverged;
    result.finding = *finding;
    return;
  }
  result.verdict = Verdict::Inconclusive;
  if (const auto open = std::ranges::find(checks, Verdict::Inconclusive, &Judgement::verdict); open != checks.end()) {
    result.reason = open->reason;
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
  result.resolution = job.arithmetic > Precision::Float32 ? checks.at(1).resolution : resolution;
  const bool identical = !result.departure && std::ranges::all_of(checks, [](const Judgement& check) {
    return check.verdict == Verdict::Identical;
  });
  result.verdict = identical ? Verdict::Identical : Verdict::Equivalent;
}

void run_each_check(Trial& trial, CaseResult& result) {
  const Determinism determinism;
  const auto add = [&](Judgement check) {
    // Later checks matter only if they part earlier, or at the same step for a better reason.
    if (check.finding) trial.steps = check.finding->step + 1;
    result.checks.push_back(std::move(check));
  };
  {
    // A narrow model runs faster on one thread. The other two checks keep the threads that production has.
    const ThreadCount threads(trial.job.size == Size::Small ? 1 : at::get_num_threads());
    add(check_in_lockstep(trial, "logic", Precision::Float64));
  }
  add(check_in_lockstep(trial, "end to end", trial.job.storage));

  Judgement repeatability = check_repeatability(trial);
  if (!determinism.exceptions().empty()) {
    const std::string excuse = fmt::format("{} has no deterministic kernel", fmt::join(determinism.exceptions(), ", "));
    trial.notes.push_back(excuse + ".");
    if (repeatability.finding) {
      repeatability = {.check = repeatability.check,
                       .precision = repeatability.precision,
                       .verdict = Verdict::Skipped,
                       .reason = excuse};
    }
  }
  add(repeatability);

  if (trial.job.contract != Contract{} && first_finding(result.checks) == nullptr) {
    result.departure = measure_departure(trial.job);
  }
  for (const std::string& warning : determinism.warnings()) trial.notes.push_back("LibTorch warns: " + warning);
}

std::optional<std::string> describe_placement(const Job& job, const Settings& settings) {
  if (job.replicas == 1 && !job.distributed) return std::nullopt;
  const std::string who = job.distributed ? fmt::format("{} processes over {}", job.replicas, settings.backend)
                                          : fmt::format("{} threads", job.replicas);
  if (job.replicas == 1)
    return fmt::format("One rank ran over {}, so nothing crossed between devices.", settings.backend);
  if (settings.own_devices) return fmt::format("The replicas were {}, each with a GPU of its own.", who);
  if (job.device.is_cpu())
    return fmt::format("The replicas were {}, with no devices of their own: they shared the CPU.", who);
  return fmt::format("The replicas were {}, with no devices of their own: they shared a GPU{}.", who,
                     job.distributed ? ", which NCCL does not allow. --replicas 1 runs over NCCL" : "");
}

}  // namespace

std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  const std::string text = from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
  std::string message = text.substr(0, text.find("\nException raised from"));
  const bool out_of_memory = dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
                             dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
                             message.find("DefaultCPUAllocator: can't allocate") != std::string::npos;
  if (!out_of_memory) return message;
  return fmt::format(
      "out of memory. A check holds the reference beside the mode, in float64; use a smaller --batch or --size, or "
      "fewer --replicas or --members.\n({})",
      message);
}

CaseResult run_checks(Trial trial, bool strict) {
  const auto start = std::chrono::steady_clock::now();
  CaseResult result;
  const Contract declared = trial.job.contract;
  if (strict) trial.job.contract = {};
  try {
    run_each_check(trial, result);
    conclude(trial.job, result);
  } catch (const std::exception& error) {
    // A divergence that was already proved stands, whatever it broke later.
    if (first_finding(result.checks) != nullptr) {
      conclude(trial.job, result);
      trial.notes.push_back("A later check failed: " + message_of(error));
    } else {
      result.verdict = Verdict::Error;
      result.reason = message_of(error);
    }
  }
  if (result.finding && declared != trial.job.contract) {
    trial.notes.emplace_back("The mode declares a difference from plain training, which --strict does not allow.");
  }
  result.notes = std::move(trial.notes);
  result.overhead_seconds = trial.overhead_seconds;
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
  return result;
}

CaseResult check_case(const Case& chosen, const Progress& progress) {
  const Objection excuse = chosen.objection ? chosen.objection : chosen.lack;
  CaseResult result{.verdict = Verdict::Skipped, .reason = excuse.value_or("")};
  Settings settings = chosen.settings();
  bool placed = false;
  const auto make_candidate = [&](const Job& job) {
    if (!placed && job.device.is_cuda() && job.replicas > 1) {
      Job on_this_machine = job;
      on_this_machine.distributed = false;
      gpu::prove_copies(on_this_machine.devices());
    }
    std::unique_ptr<Trainer> candidate = chosen.candidate(job);
    if (const auto placement = candidate->placement()) {
      settings.backend = placement->backend;
      settings.own_devices = placement->own_devices;
    }
    placed = true;
    return candidate;
  };
  if (!excuse) {
    result = run_checks({.job = chosen.job,
                         .make_candidate = make_candidate,
                         .steps = chosen.options.steps,
                         .progress = [&](const std::string& doing) { progress(chosen.name + ": " + doing); }},
                        chosen.options.strict);
  }
  if (const auto placement = describe_placement(chosen.job, settings); placed && placement)
    result.notes.push_back(*placement);
  if (chosen.job.images && !chosen.job.scenario.has.images) {
    result.notes.emplace_back("This scenario takes no images, so --data did not apply.");
  }
  result.name = chosen.name;
  result.fault = chosen.options.fault;
  result.settings = settings;
  result.replay = chosen.replay(result.finding ? result.finding->step + 1 : chosen.options.steps);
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
