#include "harness/core/engine/layers.hpp"

#include <fmt/format.h>

#include "harness/core/engine/snapshot.hpp"
#include "harness/core/judge/margins.hpp"
#include "harness/core/rules/alignment.hpp"
#include "harness/core/rules/layer_buffers.hpp"
#include "harness/core/rules/layer_rules.hpp"
#include "harness/core/rules/other_quantities.hpp"
#include "harness/core/rules/rounded_updates.hpp"
#include "harness/core/rules/shared_code.hpp"
#include "harness/core/rules/trace_pair.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

bool is_finite(const Array& array) { return measure(array, array).elements == array.size(); }

bool overflowed(const Record& step) {
  return std::ranges::any_of(
      step, [](const auto& item) { return kind_of(item.first) == Kind::Gradient && !is_finite(item.second); });
}

/// Whether the user allows an error in a tensor of a kind that `wanted` accepts.
bool allows(const std::vector<UserTolerance>& tolerances, const Record& step, bool (*wanted)(Kind)) {
  return std::ranges::any_of(tolerances, [&](const UserTolerance& given) {
    return std::ranges::any_of(step, [&](const auto& item) {
      return wanted(kind_of(item.first)) && matches(given.keys, item.first.substr(0, item.first.rfind('@')));
    });
  });
}

/// An error that the user allows in a result may be of any size in the layer that makes it.
bool allows_results_only(const std::vector<UserTolerance>& tolerances, const Record& step) {
  return allows(tolerances, step, [](Kind kind) { return kind >= Kind::Output && kind <= Kind::GradientNorm; }) &&
         !allows(tolerances, step, [](Kind kind) { return kind == Kind::Cut; });
}

/// A term that is a mean over the batch falls to the samples in other shares when the batch is split.
void excuse_shares_of_the_loss(const LayerStep& step, LayerRows& rows) {
  const auto shares = std::ranges::find_if(rows, &LayerRow::diverges);
  if (std::ranges::count_if(rows, &LayerRow::diverges) != 1 || shares->depth.key != kSampleLoss) return;
  const Array* truth = step.truth.find("loss");
  const Array* total = step.candidate.find("loss");
  if (truth != nullptr && total != nullptr && truth->shape == total->shape &&
      measure(*truth, *total).relative() <=
          std::min(shares->depth.allowance, tolerance::layers::kLeftInTheSum * shares->depth.error))
    shares->state = LayerRow::State::ReachesNoLoss;
}

class LayerWalk {
 public:
  LayerWalk(CheckContext& context, const LayerRuns& runs, Precision format)
      : context_(&context),
        runs_(runs),
        format_(format),
        candidate_(context.candidate->lead(runs.truth.leader())),
        truth_(context.reference->follow(runs.truth)),
        own_(context.reference->follow(runs.own)),
        judge_(format) {
    if (const Trace* led = context.candidate->trace_of(runs.truth.leader()); led != nullptr && context.setup.own_loop)
      pair_.emplace(TracePair{context.reference->trace_of(runs.truth)->header(), led->header(), context.strict});
  }

  Judgement run() {
    for (std::int64_t index = 0; index < context_->steps && !judge_.done(); ++index) {
      context_->progress(fmt::format("{}, step {} of {}", kLayersCheck, index + 1, context_->steps));
      const Record entering = candidate_->enter();
      if (index == 0) keep_state(entering);
      const Record led = candidate_->step();
      take(index, led);
      if (skipped_) {
        return {.check = kLayersCheck,
                .precision = format_,
                .verdict = Verdict::Skipped,
                .reason = skipped_->why,
                .omissions = {*skipped_}};
      }
      keep_state(led);
    }
    if (!judge_.done()) note_lost_updates();
    Judgement found = judge_.judgement();
    found.sound_updates = 2 * sound_steps_ > found.steps;
    found.judged_state = std::move(judged_state_);
    if (pair_ && found.finding && found.finding->location) add_lines(*found.finding, *found.finding->location);
    return found;
  }

 private:
  void skip(Omission kind, std::string why) {
    if (!skipped_) skipped_ = {kind, fmt::format("the check '{}'", kLayersCheck), std::move(why)};
  }

  /// Compiled code has none, so the reference's stand in.
  void add_lines(Finding& finding, Location& location) const {
    const Named<std::string>& own = pair_->candidate.lines;
    const bool is_own = own.find(location.layer) != nullptr;
    const Named<std::string>& lines = is_own ? own : pair_->reference.lines;
    const std::string* line = lines.find(location.layer);
    if (line == nullptr) return;
    location.line = *line;
    finding.advice += fmt::format(" The {} calls {} at {}", is_own ? "candidate" : "reference", location.layer, *line);
    if (const std::string* other = lines.find(location.neighbour); other != nullptr && *other != *line)
      finding.advice += fmt::format(", and {} at {}", location.neighbour, *other);
    finding.advice += ".";
  }

  /// A user's two sides are often one script, whose branches for 16 bits the lowered reference takes too.
  [[nodiscard]] bool may_share_code() const {
    Run emulated = runs_.own;
    emulated.variation = {.emulated = true};
    return pair_ && runs_.own.variation.lowered && format_ >= Precision::Float16 &&
           context_->reference->offers(emulated);
  }

  [[nodiscard]] bool has_fp8() const {
    return pair_ && pair_->one_has_fp8() && pair_->candidate.declares.contains(declared::kFp8);
  }

  void keep_state(const Record& record) {
    const CheckContext::Overhead overhead(*context_);
    state_.take(only(record, holds_state), *candidate_);
  }

  void take(std::int64_t index, const Record& led) {
    const std::int64_t number = context_->start + index;
    if (allows_results_only(context_->tolerances, led))
      return skip(Omission::Check,
                  "--tolerance allows an error in outputs or gradients, and none in the keys under cut/");
    if ((context_->setup.may_skip(index) || context_->setup.own_loop) && overflowed(led)) {
      if (pair_ && !std::ranges::count(pair_->candidate.skipped, index)) note_first_nan(index, led);
      return judge_.skip(number);
    }
    RoundedUpdates updates;
    LayerBuffers buffers;
    LayerRows rows = compare(index, led, runs_.own.variation, [&](const LayerStep& step) {
      if (!allows(context_->tolerances, led, [](Kind kind) { return is_state(kind) && kind != Kind::Buffer; }))
        updates = judge_rounded_updates(state_.record(), step, runs_.own.variation.lowered);
      if (!allows(context_->tolerances, led, [](Kind kind) { return kind == Kind::Buffer; }))
        buffers = judge_buffers(state_.record(), step, format_);
      routes_ = decisions_in(step.truth).routes;
    });
    if (!skipped_ && std::ranges::any_of(rows, &LayerRow::diverges)) {
      Variation doubting = runs_.own.variation;
      doubting.reach = has_fp8() ? tolerance::layers::kReachOfFp8 : tolerance::layers::reach(format_);
      rows = without_other_quantities(rows, compare(index, led, doubting, [&](const LayerStep& step) {
                                        // A cut that holds another quantity has spoilt the statistics after it.
                                        if (buffers.finding || !buffers.open.empty())
                                          buffers = judge_buffers(state_.record(), step, format_);
                                      }));
    }
    if (may_share_code() && has_large_own_errors(rows, format_)) {
      std::set<std::string> computed;
      const LayerRows emulated = compare(index, led, {.emulated = true}, [&](const LayerStep& step) {
        computed = parameters_computed_with(step.truth);
      });
      distrust_own_errors(rows, emulated, computed, format_);
    }
    // Float64 flips no decision, and float32 hardly ever, so those few rows are what diverged there.
    if (context_->wrong_in_float64 == number && format_ == Precision::Float32 &&
        std::ranges::none_of(rows, &LayerRow::diverges)) {
      for (LayerRow& row : rows)
        row.state = row.state == LayerRow::State::Flipped ? LayerRow::State::Diverges : row.state;
    }
    judge_.step(number, std::move(rows));
    judge_.find(number, std::move(updates.finding));
    if (buffers.finding && routes_ && judge_.saw_flips())
      buffers.open.insert(std::exchange(buffers.finding, {})->tensor);
    judge_.find(number, std::move(buffers.finding));
    for (const std::string& key : buffers.open)
      judge_.leave_open(key, "that buffer is further off than the reference's, which chance could explain");
    judged_state_.merge(updates.judged);
    judged_state_.merge(buffers.judged);
    sound_steps_ += updates.sound ? 1 : 0;
    lost_ = std::max(lost_, updates.lost);
    if (stuck_)
      std::erase_if(updates.stuck, [&](const std::string& name) { return !std::ranges::count(*stuck_, name); });
    stuck_ = std::move(updates.stuck);
  }

  /// Lets the reference follow in both formats. `also` sees the records before they are gone.
  LayerRows compare(std::int64_t index, const Record& led, const Variation& of_own,
                    const std::function<void(const LayerStep&)>& also) {
    const auto follow = [&](Follower& follower, Variation variation) {
      variation.reach = of_own.reach;
      follower.load(state_.record(), index, variation);
      return follower.follow(led);
    };
    const Record truth = follow(*truth_, runs_.truth.variation);
    const Record own = follow(*own_, of_own);
    const CheckContext::Overhead overhead(*context_);
    Record in_order;
    if (pair_) {
      in_order = aligned({.reference = truth, .candidate = led}, pair_->reference, pair_->candidate).candidate;
      in_order.merge(led.under("cut/"), "cut/");
      if (runs_.own.variation.lowered && own_->narrowed().to < context_->setup.formats.arithmetic)
        skip(Omission::Check,
             fmt::format("the plain run did not compute in {}; does its loop call the recorded module?",
                         name_of(format_)));
    }
    const LayerStep step{.truth = truth, .own = own, .candidate = pair_ ? in_order : led};
    also(step);
    LayerRows rows = compare_layers(step, format_, context_->tolerances);
    if (has_fp8() && !of_own.emulated) {
      Variation rounding = of_own;
      rounding.fp8 = true;
      const Record in_fp8 = follow(*own_, rounding);
      allow_for_fp8(rows, {.truth = truth, .own = in_fp8, .candidate = in_order}, format_, context_->tolerances);
    }
    excuse_shares_of_the_loss(step, rows);
    // Noise that could not be replayed spoils nothing, as long as both sides happen to draw the same.
    if (pair_ && std::ranges::any_of(rows, &LayerRow::diverges)) {
      if (const std::string why = pair_->why_a_layer_may_differ(truth, led); !why.empty())
        skip(Omission::Difference, "the layers differ. " + why);
    }
    return rows;
  }

  /// Where both sides have one, no check diverges, and so none would say where it arose.
  void note_first_nan(std::int64_t index, const Record& led) {
    if (std::exchange(saw_nan_, true)) return;
    truth_->load(state_.record(), index, runs_.truth.variation);
    const Record truth = truth_->follow(led);
    for (const LayerTensor& tensor : layer_tensors({.truth = truth, .own = truth, .candidate = led})) {
      const auto has_nan = [](const Triple& part) { return !is_finite(*part.candidate.values); };
      if (tensor.layer.empty() || std::ranges::none_of(tensor.micro_batches, has_nan)) continue;
      const std::string* line = pair_->reference.lines.find(tensor.layer);
      context_->notes.push_back(
          fmt::format("The candidate's first NaN or infinity is in the {} pass of {}{}, at step {}: {}.",
                      tensor.backward ? "backward" : "forward", tensor.layer, line != nullptr ? " (" + *line + ")" : "",
                      context_->start + index, tensor.key));
      return;
    }
  }

  void note_lost_updates() {
    if (lost_ > tolerance::layers::kMostLost) {
      context_->notes.push_back(
          fmt::format("Up to {} of a step's update rounds away, since the weights have 16 bits.", as_share(lost_)));
    }
    if (stuck_ && !stuck_->empty())
      context_->notes.push_back(fmt::format("Every update of {} rounded away in 16 bits.", first_few(*stuck_)));
  }

  CheckContext* context_;
  LayerRuns runs_;
  Precision format_;
  std::unique_ptr<Trainer> candidate_;
  std::unique_ptr<Follower> truth_;
  std::unique_ptr<Follower> own_;
  LayerJudge judge_;
  std::optional<TracePair> pair_;  ///< for loops that hooks have recorded
  Snapshot state_;                 ///< the candidate's, as it left the last step
  std::optional<Unjudged> skipped_;
  std::set<std::string> judged_state_;
  bool routes_ = false;
  bool saw_nan_ = false;
  std::int64_t sound_steps_ = 0;
  double lost_ = 0;
  std::optional<std::vector<std::string>> stuck_;  ///< in every step so far
};

}  // namespace

std::optional<LayerRuns> layer_runs(const Formats& candidate, Precision reference) {
  if (candidate.storage == Precision::Float64) return std::nullopt;
  const bool lowered = candidate.arithmetic > reference;
  // Float32 is wide enough for ten bits or fewer.
  return LayerRuns{.truth = {.float64 = !lowered || reference != Precision::Float32, .cuts = true},
                   .own = {.cuts = true, .variation = {.lowered = lowered}}};
}

Judgement check_layers(CheckContext& context, const LayerRuns& runs, Precision format) {
  context.candidate->rewind(runs.truth.leader());
  return LayerWalk(context, runs, format).run();
}

}  // namespace lockstep
