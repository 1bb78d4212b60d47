#include "harness/core/calls/calls.hpp"

#include <fmt/format.h>

#include <chrono>

#include "harness/core/calls/call_advice.hpp"
#include "harness/core/calls/call_rules.hpp"
#include "harness/core/calls/contract.hpp"
#include "harness/core/engine/working_resolution.hpp"
#include "harness/core/system/process.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

constexpr const char* kExamplesCheck = "examples";
constexpr const char* kDerivedCheck = "derived inputs";

template <class Item>
void add_new(std::vector<Item>& known, const std::vector<Item>& items) {
  for (const Item& item : items) {
    if (std::ranges::count(known, item) == 0) known.push_back(item);
  }
}

std::string last_line_of(std::string text) {
  text.erase(text.find_last_not_of('\n') + 1);
  return text.substr(text.rfind('\n') + 1);
}

Speed speed_of(const nlohmann::json& race) {
  using Repetitions = std::vector<std::array<double, 2>>;
  const Repetitions plain = race.at("seconds").at("reference");
  const Repetitions fast = race["seconds"].at("candidate");
  const auto spread_of = [&](const auto& measure) {
    std::vector<double> values;
    for (std::size_t turn = 0; turn < fast.size(); ++turn) values.push_back(measure(plain.at(turn), fast[turn]));
    return Spread::of(values);
  };
  Speed speed{.samples_per_second = spread_of([](auto, auto own) { return 1 / (own[0] + own[1]); }),
              .speedup = spread_of([](auto other, auto own) { return (other[0] + other[1]) / (own[0] + own[1]); }),
              .repetitions = std::ssize(fast),
              .peak_bytes = race.at("peak_bytes").at("candidate"),
              .reference_peak_bytes = race["peak_bytes"].at("reference").get<std::int64_t>()};
  for (std::size_t pass = 0; pass < (race.at("goes_back") ? 2U : 1U); ++pass) {
    speed.passes.push_back({.seconds = spread_of([&](auto, auto own) { return own.at(pass); }),
                            .reference_seconds = spread_of([&](auto other, auto) { return other.at(pass); })});
  }
  return speed;
}

class CallWalk {
 public:
  explicit CallWalk(const CallOptions& options)
      : options_(&options),
        caller_(options.channel, options.room, options.demands.allowed->contains(Omission::InitialState)),
        rules_(caller_, options.tolerances) {}

  CaseResult run() {
    const std::vector<CallInput> inputs = caller_.inputs();
    if (const std::vector<std::string> unvaried = caller_.facts().at("unvaried"); !unvaried.empty()) {
      found_.unjudged.push_back({Omission::Inputs, "other values of " + first_few(unvaried),
                                 "none can be derived, so an error that needs them would not show"});
    }
    for (const auto& [example, axis] : caller_.facts().at("unshortened").get<std::vector<std::array<int, 2>>>()) {
      found_.unjudged.push_back({Omission::Inputs,
                                 fmt::format("example {} with another size along axis {}", example, axis),
                                 "another argument may depend on that length, so give an odd one as an example"});
    }
    for (const CallInput& input : inputs) {
      if (!found_.finding && found_.reason.empty()) try_out(input);
    }
    CaseResult result = verdict();
    if (!passes(result.verdict) || !options_->timed) return result;
    try {
      const nlohmann::json race = caller_.race();
      CallInput timed = inputs.at(race.at("input"));
      timed.draw = race.at("draw");
      timed.kind = CallInput::Kind::Timed;
      timed.words += " with other values, in a timed call";
      judge(timed);
      result = verdict();
      if (passes(result.verdict)) result.speed = speed_of(race);
    } catch (const Refusal& refusal) {
      found_.unjudged.push_back(
          {Omission::Timing, "the " + refusal.role, "it failed when it was timed. " + last_line_of(refusal.what())});
      result = verdict();
    }
    return result;
  }

 private:
  void try_out(const CallInput& input) {
    try {
      judge(input);
    } catch (const Refusal& refusal) {
      if (input.kind == CallInput::Kind::Given || tells_of_exhaustion(refusal.what())) {
        throw std::runtime_error(
            fmt::format("the {} failed on {}:\n{}", refusal.role, input.words, last_words(refusal.what())));
      }
      // A kernel may refuse another size, but one that fails on its second call is of no use.
      const bool is_needed = input.kind == CallInput::Kind::Again && refusal.role == "candidate";
      found_.unjudged.push_back({is_needed ? Omission::Rerun : Omission::Inputs, input.words,
                                 fmt::format("the {} refuses that. {}", refusal.role, last_line_of(refusal.what()))});
    }
  }

  void judge(const CallInput& input) {
    const bool is_given = input.kind == CallInput::Kind::Given;
    const CallTrial trial = caller_.whole(input);
    if (!is_given && defeats_the_reference(trial)) {
      found_.unjudged.push_back({Omission::Inputs, input.words, "the reference is not accurate there itself"});
      return;
    }
    ++(is_given ? found_.judged.examples : found_.judged.derived);
    if (is_given) found_.judged.steps.push_back(input.example);
    if (std::optional<Finding> breach = breach_in(trial)) return report(*std::move(breach), input, trial, true);
    add_new(found_.unjudged, omissions_in(trial));
    add_new(found_.notes, notes_on(trial));
    const CallRows whole = rules_.of_whole(input, trial);
    const bool has_numbers =
        std::ranges::any_of(trial.facts.at("counts"), [](const auto& count) { return count.at("elements") > 0; });
    has_judged_ = has_judged_ || (is_given && (has_numbers || !whole.rows.empty()));
    same_bits_ = same_bits_ && !trial.facts.at("lowered") && whole.omissions.empty() &&
                 std::ranges::all_of(whole.rows, [](const LayerRow& row) { return row.apart == 0; });
    format_ = std::max(format_, trial.format);
    if (caller_.facts().at("has_layers") && (is_given || whole.diverge()) && is_settled_by_layers(input, trial)) return;
    add_new(found_.unjudged, whole.omissions);
    LayerJudge& judge = judge_of(is_given ? kExamplesCheck : kDerivedCheck, trial.format);
    judge.step(input.example, whole.rows);
    if (judge.done()) report(judge.judgement().finding.value(), input, trial, false);
  }

  /// The layers decide, if watching them changes no bit of the results. Errors that are large over the whole call and
  /// in no layer are then rounding that the layers have amplified.
  bool is_settled_by_layers(const CallInput& input, const CallTrial& whole) try {
    LayerJudge& judge = judge_of(input.kind == CallInput::Kind::Given ? kLayersCheck : kDerivedCheck, whole.format);
    bool settles = !input.is_rescaled();
    for (int draw = 0; draw == 0 || (judge.saw_flips() && draw < tolerance::layers::kMostFlips); ++draw) {
      const CallTrial trial = caller_.by_layers(input.redrawn(draw), 0);
      LayerRows rows = rules_.of_layers(input.redrawn(draw), trial);
      const auto is_shared_cut = [](const LayerRow& row) { return row.kind == Kind::Cut && row.elements > 0; };
      if (std::ranges::none_of(rows, is_shared_cut)) return false;
      const auto is_open = [](const LayerRow& row) { return row.state == LayerRow::State::Open; };
      settles = settles && trial.facts.at("ships") && std::ranges::none_of(rows, is_open);
      judge.step(input.example, std::move(rows));
      if (!judge.done()) continue;
      Finding finding = judge.judgement().finding.value();
      if (finding.location) finding.location->line = trial.facts.at("lines").value(finding.location->layer, "");
      if (finding.location && !finding.location->line.empty())
        finding.advice += fmt::format(" {} is called at {}.", finding.location->layer, finding.location->line);
      report(std::move(finding), input.redrawn(draw), whole, false);
      return true;
    }
    return settles;
  } catch (const Refusal& refusal) {
    add_new(found_.unjudged,
            {{Omission::Check, "the layers",
              fmt::format("the {} fails while it is watched. {}", refusal.role, last_line_of(refusal.what()))}});
    return false;
  }

  LayerJudge& judge_of(const char* check, Precision format) {
    return judges_.try_emplace({check, format}, format, Kind::Output).first->second;
  }

  void report(Finding finding, const CallInput& input, const CallTrial& trial, bool is_breach) {
    const nlohmann::json& draws = trial.facts.at("draws");
    if (draws.at("reference") && !is_breach && finding.cause != Cause::NonFinite) {
      found_.reason = fmt::format(
          "The sides differ on {}, but random numbers are drawn, and one seed need not give both the same. Switch "
          "dropout off, or pass the noise as an argument.\n{}",
          input.words, finding.evidence.front());
      return;
    }
    advise(finding, input, trial.format, is_breach);
    if (draws.at("candidate") && !draws["reference"] && !is_breach) {
      finding.cause = Cause::RandomStream;
      finding.advice = "The candidate draws random numbers, and the reference none. Is it in training mode?";
    }
    const std::vector<std::string> apart = caller_.facts().at("apart");
    if (!apart.empty() && !is_breach && !options_->demands.allowed->contains(Omission::InitialState)) {
      finding.cause = Cause::InitialStateDiffers;
      finding.evidence.push_back(fmt::format("The sides have other values in {}.", first_few(apart)));
      finding.advice =
          "Load the same weights into both. With allow=\"initial-state\", the reference takes the candidate's.";
    }
    finding.step = input.example;
    finding.input = {.words = input.words, .place = input.place, .draw = input.draw};
    found_.finding = std::move(finding);
  }

  [[nodiscard]] CaseResult verdict() const {
    CaseResult result = found_;
    for (const char* fact : {"torch", "threads", "gpu"}) {
      if (const std::string value = caller_.facts().at(fact); !value.empty())
        result.environment.set(std::string_view(fact) == "torch" ? "libtorch" : fact, value);
    }
    std::map<Precision, std::vector<Judgement>> by_format;  // those of the examples
    for (const auto& [kind, judge] : judges_) {
      Judgement check = judge.judgement();
      check.check = kind.first;
      if (check.finding) check.finding = found_.finding;
      if (check.check == kDerivedCheck) {  // the resolution is that on the examples
        check.sharpness.clear();
        check.resolution.reset();
      }
      if (check.verdict == Verdict::Skipped) continue;
      if (!check.sharpness.empty()) by_format[check.precision].push_back(check);
      result.checks.push_back(std::move(check));
    }
    std::ranges::stable_partition(result.checks, [](const Judgement& check) { return check.check != kDerivedCheck; });
    if (!result.finding && result.reason.empty() && !has_judged_)
      result.reason = "The examples gave no result but zeros, NaN or empty tensors, which proves nothing.";
    if (result.finding || !result.reason.empty()) {
      result.verdict = result.finding ? Verdict::Diverged : Verdict::Inconclusive;
      return result;
    }
    const bool is_exact = same_bits_ || by_format.empty();
    result.verdict =
        same_bits_ && result.unjudged.end() == std::ranges::find(result.unjudged, Omission::Flips, &Unjudged::kind)
            ? Verdict::Identical
            : Verdict::Equivalent;
    result.working = {.precision = format_};
    for (const auto& [format, checks] : is_exact ? decltype(by_format)() : by_format)
      add_later_resolution(working_resolution_of(checks, {.arithmetic = format}), *result.working);
    if (!is_exact) result.resolution = result.working->tensors.front().second;
    if (!caller_.facts().at("with_gradients"))
      result.unjudged.push_back({Omission::Check, "the gradients", "diff_call was called under no_grad"});
    for (Judgement& check : result.checks) {
      if (is_exact) check.omissions.clear();
      check.unjudged.clear();  // its omissions have them
    }
    open_account(result);
    close_account(options_->demands, result);
    return result;
  }

  const CallOptions* options_;
  Caller caller_;
  CallRules rules_;
  std::map<std::pair<std::string, Precision>, LayerJudge> judges_;
  CaseResult found_;  ///< all but the verdict and the checks
  Precision format_ = Precision::Float64;
  bool same_bits_ = true;
  bool has_judged_ = false;
};

}  // namespace

CaseResult diff_calls(const CallOptions& options) {
  const auto began = std::chrono::steady_clock::now();
  CaseResult result;
  try {
    result = CallWalk(options).run();
  } catch (const Crowded&) {
    result = {.verdict = Verdict::Error,
              .reason = "There is no memory left to compare the results. Use a smaller example."};
  } catch (const std::exception& error) {
    result = {.verdict = Verdict::Error, .reason = error.what()};
  }
  result.seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - began).count();
  return result;
}

}  // namespace lockstep
