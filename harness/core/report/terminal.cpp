#include "harness/core/report/terminal.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <map>
#include <sstream>
#include <utility>

#include "harness/core/judge/margins.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

constexpr std::size_t kWidth = 100;

/// Indented and wrapped. Line breaks in the text are kept.
std::string paragraph(const std::string& text) {
  std::string wrapped;
  std::istringstream lines(text);
  for (std::string given; std::getline(lines, given);) {
    std::string line = " ";
    std::istringstream words(given);
    for (std::string word; words >> word;) {
      if (line.size() > 1 && line.size() + 1 + word.size() > kWidth) wrapped += std::exchange(line, " ") + "\n";
      line += " " + word;
    }
    wrapped += line + "\n";
  }
  return wrapped;
}

std::string sharpness_of(const CaseResult& result) {
  const WorkingResolution& working = *result.working;
  std::string text = fmt::format("{} in {}, ", name_of(result.verdict), name_of(working.precision));
  if (working.sharpness.empty()) {
    const bool has_flips = std::ranges::count(result.unjudged, Omission::Flips, &Unjudged::kind) > 0;
    text += has_flips ? "apart from flipped decisions" : "bit for bit";
  } else {
    const bool some = !working.coarser.empty() && working.coarser.size() < working.tensors.size();
    text += fmt::format("{}down to an error of {} in any {}{}",
                        working.error > tolerance::kCoarse ? "but coarse: " : "", as_share(working.error),
                        working.by_layers            ? "layer"
                        : result.judged.examples > 0 ? "result"
                                                     : "gradient",
                        some ? fmt::format(", but coarse in {}", so_many(std::ssize(working.coarser), "tensor")) : "");
  }
  if (!working.in_fp8.empty()) text += fmt::format(", and of {} in the products of FP8", as_share(working.fp8_error));
  for (const Judgement& check : result.checks) {
    if (check.resolution && check.precision == Precision::Float64 && working.precision != Precision::Float64)
      text += fmt::format(" (the logic, in float64: {:.0e})", *check.resolution);
  }
  return text;
}

std::string headline(const CaseResult& result) {
  if (const auto& finding = result.finding) {
    const std::string where = finding->input ? "on " + finding->input->words : fmt::format("at step {}", finding->step);
    return fmt::format("DIVERGED {}, {}: {}", where, finding->phase, id_of(finding->cause));
  }
  if (passes(result.verdict) && result.working) return sharpness_of(result);
  if (result.verdict == Verdict::Skipped) return "skipped: " + result.reason;
  if (passes(result.verdict)) return std::string(name_of(result.verdict));
  return result.verdict == Verdict::Error ? "ERROR" : "INCONCLUSIVE";
}

std::string check_line(const Judgement& check, bool of_calls) {
  std::string line = fmt::format("  {:<14} {:<9} ", check.check, name_of(check.precision));
  if (check.verdict == Verdict::Inconclusive) return line + "settled nothing by itself\n";
  if (!passes(check.verdict)) return line + fmt::format("{}\n", name_of(check.verdict));
  const bool audit = check.check == kKernelCheck;
  line += fmt::format("{}, {}", so_many(check.steps, of_calls ? "call" : "step"),
                      so_many(check.tensors, audit ? "call" : "tensor"));
  if (!check.skipped_steps.empty()) line += fmt::format(", {} skipped for overflow", check.skipped_steps.size());
  if (check.resolution && check.check != kLayersCheck && !of_calls)
    line += fmt::format("; gradients within {:.0e}, resolution {:.1e}", check.worst_gap, *check.resolution);
  return line + "\n";
}

/// As "steps 0 to 4 and 8".
std::string in_ranges(const std::vector<std::int64_t>& steps) {
  std::vector<std::string> ranges;
  for (std::size_t first = 0, last = 0; first < steps.size(); first = ++last) {
    while (last + 1 < steps.size() && steps[last + 1] == steps[last] + 1) ++last;
    ranges.push_back(first == last ? std::to_string(steps[first]) : fmt::format("{} to {}", steps[first], steps[last]));
  }
  return fmt::format("step{} {}", steps.size() == 1 ? "" : "s", fmt::join(ranges, ", "));
}

/// What the verdict covers, and what it does not. An inconclusive one has told the entries that made it so.
std::string account_of(const CaseResult& result) {
  if (result.finding || result.judged.steps.empty()) return "";
  std::string text;
  if (const Judged& judged = result.judged; judged.parameters > 0) {
    text = paragraph(
        fmt::format("Judged: {} and {}, at {}{}.{}", so_many(judged.parameters, "parameter"),
                    judged.average.empty() ? "no EMA" : "their EMA in " + judged.average, in_ranges(judged.steps),
                    judged.training.empty() ? "" : " of the training at " + judged.training,
                    judged.checked > 0 ? fmt::format(" All {} steps got the cheap checks.", judged.checked) : ""));
  }
  std::vector<std::string> lines = told(result.unjudged);
  std::erase_if(lines, [&](const std::string& line) { return result.reason.find(line) != std::string::npos; });
  return lines.empty() ? text : text + paragraph(fmt::format("Not judged:\n{}", fmt::join(lines, "\n")));
}

std::string speed_of_a_call(const Speed& own) {
  std::string text = fmt::format("  {:.3g}x the reference ({:.3g} to {:.3g}): medians and quartiles of {}\n",
                                 own.speedup.median, own.speedup.low, own.speedup.high, own.repetitions);
  const auto in_ms = [](const Spread& time) {
    return fmt::format("{:.3g} ms ({:.3g} to {:.3g})", 1e3 * time.median, 1e3 * time.low, 1e3 * time.high);
  };
  for (const Speed::Pass& pass : own.passes) {
    text += fmt::format("  {:<8} {}, and {} for the reference\n", &pass == own.passes.data() ? "forward" : "backward",
                        in_ms(pass.seconds), in_ms(pass.reference_seconds));
  }
  return text + fmt::format("  {:.3g} MB of memory at most, and {:.3g} MB for the reference\n",
                            static_cast<double>(own.peak_bytes) / 1e6,
                            static_cast<double>(own.reference_peak_bytes.value_or(0)) / 1e6);
}

std::string speed_lines(const Speed& own, const std::vector<Speed>& scaling) {
  if (!own.passes.empty()) return speed_of_a_call(own);
  const Spread& rate = own.samples_per_second;
  std::string text = fmt::format(
      "  {:.0f} samples/s ({:.0f} to {:.0f}), {:.2f}x the reference ({:.2f} to {:.2f}): medians and quartiles of {}\n",
      rate.median, rate.low, rate.high, own.speedup.median, own.speedup.low, own.speedup.high, own.repetitions);
  const double megabytes = static_cast<double>(own.peak_bytes) / 1e6;
  if (own.deterministic_ratio) {
    text += fmt::format("  {:.3f} MB of tensors at most; {:.2f}x as fast with deterministic kernels\n", megabytes,
                        *own.deterministic_ratio);
  } else if (own.reference_peak_bytes) {
    text += fmt::format("  {:.0f} MB of memory at most, and {:.0f} MB for the reference\n", megabytes,
                        static_cast<double>(*own.reference_peak_bytes) / 1e6);
  }
  if (!scaling.empty()) text += "  members  replicas   samples/s   speed-up         MB\n";
  for (const Speed& point : scaling) {
    text +=
        fmt::format("  {:>7}  {:>8}  {:>10.0f}  {:>9.2f}  {:>9.3f}\n", point.members, point.replicas,
                    point.samples_per_second.median, point.speedup.median, static_cast<double>(point.peak_bytes) / 1e6);
  }
  return text;
}

std::string learning_table(const Learning& learning) {
  std::string text = fmt::format("\n  Free runs of {} on {}   stalled   median final loss\n",
                                 so_many(std::ssize(learning.runs.front().reference), "step"),
                                 so_many(std::ssize(learning.runs), "seed"));
  for (const auto& [name, side] : {std::pair{"the mode", learning.candidate},
                                   {"the reference", learning.reference},
                                   {"the same, moved by rounding", learning.control}}) {
    text += fmt::format("    {:<33} {:>7}   {:.4g}\n", name, side.stalls, side.final_loss);
  }
  return text;
}

std::string details(const CaseResult& result) {
  std::string text;
  if (const auto& finding = result.finding) {
    text += "\n" + paragraph(fmt::format("{}\nFirst tensor: {}", fmt::join(finding->evidence, "\n"), finding->tensor));
    text += "\n" + paragraph(finding->advice);
    if (!finding->saved.empty()) text += fmt::format("  Alone: {}\n", own_command({"replay", finding->saved}));
  } else if (passes(result.verdict) && result.speed && result.settings) {
    text += speed_lines(*result.speed, result.scaling);
  } else if (passes(result.verdict)) {
    for (const Judgement& check : result.checks) text += check_line(check, result.judged.examples > 0);
    if (result.speed) text += speed_lines(*result.speed, result.scaling);
  } else if (const std::size_t end = result.reason.find(":\n");
             result.verdict == Verdict::Error && end != std::string::npos) {
    text += paragraph(result.reason.substr(0, end + 1));
    std::istringstream output(result.reason.substr(end + 2));  // of another program, such as a traceback
    for (std::string line; std::getline(output, line);) text += "    " + line + "\n";
  } else {
    text += paragraph(result.reason);
  }
  if (const auto& learning = result.learning) {
    text += learning_table(*learning);
    if (text.find(paragraph(learning->explanation)) == std::string::npos) text += paragraph(learning->explanation);
  }
  if (const auto& upgrade = result.upgrade; upgrade && upgrade->speedup) {
    const auto rate = [](const Upgrade::Side& side) {
      const Spread& spread = side.samples_per_second.value();
      return fmt::format("{:.0f} samples/s ({:.0f} to {:.0f}) on {}", spread.median, spread.low, spread.high,
                         side.version);
    };
    text += paragraph(fmt::format(
        "{:.2f} times as fast ({:.2f} to {:.2f}): {}, and {}. Medians and quartiles of {} interleaved turns.",
        upgrade->speedup->median, upgrade->speedup->low, upgrade->speedup->high, rate(upgrade->from), rate(upgrade->to),
        upgrade->repetitions));
  }
  if (const auto& departure = result.departure) {
    text += paragraph(fmt::format(
        "Declared difference: {}. It moves the gradient by {:.3g}% and the loss by {:.3g}% from plain training, at "
        "step 0. --strict counts it as a divergence.",
        departure->what, 100 * departure->gradient, 100 * departure->loss));
  }
  text += account_of(result);
  for (const std::string& note : result.notes) text += paragraph(note);
  for (const std::string& warning : result.warnings) text += paragraph("Warning: " + warning);
  if (!passes(result.verdict) && !result.replay.empty()) text += fmt::format("\n  Replay: {}\n", result.replay);
  return text + "\n";
}

}  // namespace

std::string as_text(const CaseResult& result) {
  const std::string title = result.fault.empty() ? result.name : fmt::format("{} with {}", result.name, result.fault);
  const auto& expectation = result.expectation;
  if (expectation && expectation->met && !expectation->known_failure) {
    const std::string what =
        result.finding ? fmt::format("caught at step {}: {}", result.finding->step, id_of(result.finding->cause))
                       : "harmless: " + headline(result);
    return fmt::format("{:<30} {:<28} {}\n", result.fault, result.name, what);
  }
  std::string text = fmt::format("{:<26} {}\n", title, headline(result));
  if (result.verdict == Verdict::Skipped) return text;
  if (expectation)
    text += paragraph(
        fmt::format("{} {}.", expectation->met ? "This is" : "UNEXPECTED: it should have been", expectation->what));
  return text + details(result);
}

std::string summary_of(const Result& result) {
  std::map<std::string, int> counts;
  for (const CaseResult& one : result.cases) {
    const bool expected = one.expectation && one.verdict != Verdict::Skipped;
    if (expected) {
      const char* met = one.expectation->known_failure ? "known to fail" : "as expected";
      ++counts[one.expectation->met ? met : "unexpected"];
    } else {
      ++counts[std::string(name_of(one.verdict))];
    }
  }
  std::vector<std::string> parts;
  for (const auto& [what, count] : counts) parts.push_back(fmt::format("{} {}", count, what));
  std::string text = fmt::format("{}\n", fmt::join(parts, ", "));
  if (const Named<std::string>& facts = result.environment; facts.find("driver") != nullptr) {
    text += fmt::format("GPU: {}; driver {}, CUDA {}, cuDNN {}, NCCL {}\n", facts["gpu"], facts["driver"],
                        facts["cuda"], facts["cudnn"], facts["nccl"]);
  }
  return text;
}

std::string as_text(const Listing& listing) {
  std::string cases = "Cases\n";
  std::string unfit = "\nPairs that do not fit\n";
  for (const Listing::Pair& pair : listing.pairs) {
    if (pair.reason.empty()) {
      cases += pair.needs.gpu ? fmt::format("  {:<30} needs a GPU\n", pair.name) : fmt::format("  {}\n", pair.name);
    } else {
      unfit += fmt::format("  {:<30} {}\n", pair.name, pair.reason);
    }
  }
  std::string faults = "\nFaults, each with a case that shows it\n";
  std::string harmless = "\nHarmless changes\n";
  for (const Listing::Change& change : listing.changes) {
    (change.causes.empty() ? harmless : faults) +=
        fmt::format("  {:<30} {:<28} {}\n", change.name, change.shown_on, change.summary);
  }
  return cases + unfit + faults + harmless;
}

}  // namespace lockstep
