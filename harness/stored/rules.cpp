#include "harness/stored/rules.hpp"

#include <algorithm>

#include "harness/judge/rows.hpp"
#include "harness/judge/tolerance.hpp"

namespace lockstep {
namespace {

namespace limit = tolerance::stored;

constexpr double kNever = std::numeric_limits<double>::infinity();
/// Fewer elements than this fit one factor by chance.
constexpr std::size_t kFewestToFit = 3;

bool is_one_sided(const Comparison& row) {
  return row.standing == Standing::OnlyInReference || row.standing == Standing::OnlyInCandidate;
}

bool is_apart(const Comparison& row) { return row.standing >= Standing::Open; }

/// Such a slot is a moving average of gradients or their squares, and cannot jump.
bool is_moment(const std::string& key) {
  return key.ends_with("/momentum_buffer") || key.ends_with("/exp_avg") || key.ends_with("/exp_avg_sq") ||
         key.ends_with("/square_avg");
}

void settle(Comparison& row, double agreement, double proof) {
  row.allowance = agreement;
  if (row.standing != Standing::Differs || (row.relative > proof && row.relative > agreement)) return;
  row.standing = row.relative <= agreement ? Standing::Agrees : Standing::Open;
}

/// The distance over the tensor's length, or over the length that it would have with a typical element.
double on_scale(const Gap& gap, double typical) {
  const double scale = std::max(gap.reference(), typical * std::sqrt(static_cast<double>(gap.elements)));
  return scale > 0 ? gap.distance() / scale : gap.relative();
}

/// Proves those of the `suspects` different that one factor fits, if it also fits all of them together.
void prove_by_factor(const std::vector<Comparison*>& suspects, double least) {
  Gap joint;
  for (const Comparison* row : suspects) joint += row->gap;
  const std::optional<double> factor = joint.factor();
  if (!factor || std::abs(*factor - 1) <= least || joint.elements < kFewestToFit) return;
  for (Comparison* row : suspects) {
    const std::optional<double> own = row->gap.factor();
    if (!own || std::abs(*own - 1) <= least || row->parts()) continue;
    row->standing = Standing::Differs;
    row->relative = row->gap.relative();
    row->allowance = least;
  }
}

}  // namespace

/// One step's rows, settled phase by phase.
class StoredRules::Step {
 public:
  Step(StoredRules& rules, const Sides& before, const Sides& after, const Survey& found)
      : rules_(&rules),
        before_(&before),
        after_(&after),
        found_(&found),
        precision_(rules.terms_.formats.arithmetic),
        rows_(pair_up(after.reference, after.candidate,
                      [&](const std::string& key, const Array&, const Array&) { return found.gaps.at(key); })) {
    Gap parameters;
    for (const auto& [key, gap] : rules.drift_) {
      if (kind_of(key) != Kind::Parameter) continue;
      parameters += gap;
      double& furthest = drift_by_size_[gap.elements];
      furthest = std::max(furthest, gap.distance());
    }
    const double typical =
        parameters.reference() / std::sqrt(std::max<double>(1, static_cast<double>(parameters.elements)));
    for (const auto& [key, gap] : rules.drift_) {
      if (kind_of(key) <= Kind::Buffer) drift_ = std::max(drift_, on_scale(gap, typical));
    }
  }

  Comparisons judge(Circumstances circumstances) {
    if (circumstances.skipped)
      std::erase_if(rows_,
                    [](const Comparison& row) { return row.kind >= Kind::Gradient && row.kind != Kind::Buffer; });
    for (Comparison& row : rows_of(rows_, Kind::Input, Kind::Noise))
      judge_exact(row, tolerance::of_value(stored_as(row.key)));
    for (Comparison& row : of(Kind::Rate))
      judge_exact(row, std::max(tolerance::rate(std::max(stored_as(row.key), storage())), kRateFloor));
    judge_forward();
    const std::set<std::string> unused = judge_gradients();
    judge_loss();
    for (Comparison& row : of(Kind::Buffer)) judge_buffer(row);
    for (Comparison& row : of(Kind::Slot)) judge_slot(row, unused);
    judge_updates();
    for (Comparison& row : of(Kind::Ema)) judge_average(row);
    withdraw_proofs(circumstances.excused);
    return std::move(rows_);
  }

 private:
  /// A schedule that works from its last rate piles up rounding.
  static constexpr double kRateFloor = 1e-12;

  std::span<Comparison> of(Kind kind) { return rows_of(rows_, kind, kind); }
  [[nodiscard]] Precision storage() const { return rules_->terms_.formats.storage; }
  [[nodiscard]] double noise() const { return eps(precision_) + drift_; }

  [[nodiscard]] Precision stored_as(const std::string& key) const {
    Precision coarsest = Precision::Float64;
    for (const Record* side : {&after_->reference, &after_->candidate}) {
      if (const Array* array = side->find(key)) coarsest = std::max(coarsest, array->precision());
    }
    return coarsest;
  }

  [[nodiscard]] bool is_counter(const std::string& key) const {
    const Array* array = after_->reference.find(key);
    return key.ends_with("/step") || (array != nullptr && array->type == Array::Type::Int64);
  }

  [[nodiscard]] Gap incoming(const std::string& key) const {
    return rules_->drift_.contains(key) ? rules_->drift_.at(key) : Gap();
  }
  [[nodiscard]] Gap outgoing(const std::string& key) const {
    return found_->gaps.contains(key) ? found_->gaps.at(key) : Gap();
  }

  [[nodiscard]] bool has_few_samples() const {
    const auto few = [](const auto& item) {
      const Kind kind = kind_of(item.first);
      return (kind == Kind::Input || kind == Kind::Output) && !item.second.shape.empty() &&
             item.second.shape[0] <= limit::kFewSamples;
    };
    const auto statistic = [](const auto& item) { return is_statistic(item.first); };
    return rules_->terms_.few_samples ||
           (std::ranges::any_of(after_->reference, statistic) && std::ranges::any_of(after_->reference, few));
  }

  /// Drift earns these no allowance. Inputs may follow from the model, though, so as much as it moves is no proof.
  void judge_exact(Comparison& row, double allowance) const {
    if (is_counter(row.key)) return;
    settle(row, allowance, drift_ > 0 && row.kind == Kind::Input ? limit::agreement(precision_, noise()) : 0);
  }

  void judge_forward() {
    double largest_output = 0;
    bool equal = drift_ == 0 && !of(Kind::Output).empty();
    for (Comparison& row : of(Kind::Output)) {
      equal = equal && row.standing == Standing::Identical;
      if (is_counter(row.key)) {  // a decision, such as a predicted class
        if (row.standing == Standing::Differs) row.standing = Standing::Unjudged;
        continue;
      }
      forward_gap_ = std::max(forward_gap_, row.relative);
      largest_output = std::max(
          largest_output, row.gap.reference() / std::sqrt(std::max<double>(1, static_cast<double>(row.gap.elements))));
      settle(row, limit::agreement(precision_, noise()), limit::proof(precision_, noise()));
    }
    if (of(Kind::Output).empty()) forward_gap_ = noise();
    if (!equal) forward_gap_ = std::max(forward_gap_, std::numeric_limits<double>::min());

    // A loss near zero is the difference of far larger numbers, and so are its gradients.
    for (const Comparison& row : of(Kind::Loss)) {
      const double loss = std::max(row.gap.reference(), std::numeric_limits<double>::min());
      rules_->largest_loss_ = std::max(rules_->largest_loss_, loss);
      cancellation_ = std::max(rules_->largest_loss_ / loss, largest_output / std::sqrt(loss));
    }
  }

  /// Returns the parameters that have a gradient of zeros on one side, and none on the other.
  std::set<std::string> judge_gradients() {
    const std::span<Comparison> rows = rows_of(rows_, Kind::Gradient, Kind::GradientNorm);
    const double typical = typical_element(rows);
    const double feed = forward_gap_ * cancellation_;
    const double smooth = limit::agreement(precision_, (eps(precision_) * cancellation_) + feed);
    const double least = limit::least_scale(precision_, cancellation_ * std::max(forward_gap_, eps(precision_)));
    // Without drift, or with so few bits that every step flips decisions, the usual jump counts as agreement.
    const bool jumps =
        forward_gap_ > 0 && ((rules_->terms_.follows && !rules_->terms_.smooth) || precision_ > Precision::Float32);
    const double agreement = jumps ? std::max(smooth, limit::usual_jump(precision_, forward_gap_)) : smooth;
    const double proof =
        forward_gap_ > 0 ? limit::jump_proof(precision_, feed) : cancellation_ * limit::jump_proof(precision_, 0);

    std::vector<Comparison*> suspects;
    Gap whole;
    for (Comparison& row : rows) {
      if (row.kind == Kind::Gradient && !is_one_sided(row)) {
        whole += row.gap;
        row.relative = on_scale(row.gap, typical);
        const bool sizeable = row.relative > row.gap.relative() / 1000;
        if (row.relative > smooth || (sizeable && row.gap.relative() > least / 2)) suspects.push_back(&row);
      }
      const bool vanished = row.gap.candidate_squares == 0 || row.gap.reference_squares == 0;
      vanished ? settle(row, smooth, 0) : settle(row, agreement, proof);
      row.allowance = agreement;
    }
    // No batch norm comes between the loss and the first gradient, so its rounding cannot have scaled that one.
    const bool from_the_loss = !suspects.empty() && suspects.front() == rows.data();
    if (forward_gap_ == 0 || !has_few_samples() ||
        (from_the_loss && 2 * suspects.size() > rows.size() && whole.factor()))
      prove_by_factor(suspects, least);

    const auto ratio_of = [](const Gap& gap) {
      return std::max(gap.candidate() / gap.reference(), gap.reference() / gap.candidate());
    };
    const double ratio =
        from_the_loss && !has_few_samples() ? std::min(ratio_of(whole), ratio_of(rows.front().gap)) : 1;
    if (precision_ > Precision::Float32 && ratio > std::max(limit::kLengthRatio, 1 + least) &&
        std::ranges::none_of(of(Kind::Output), is_apart)) {
      for (Comparison* row : suspects) {
        row->standing = std::max(row->standing, Standing::Differs);
        row->allowance = std::min(row->relative, least);
      }
    }
    return equate_zeros_with_none(of(Kind::Gradient));
  }

  void judge_loss() {
    for (Comparison& row : of(Kind::Loss)) {
      // With the outputs at hand, the loss has only their gap to answer for.
      const double feed = cancellation_ * std::max(forward_gap_, eps(precision_));
      const double proof =
          of(Kind::Output).empty() ? limit::proof(precision_, feed) : 10 * limit::least_scale(precision_, feed);
      settle(row, cancellation_ * limit::agreement(precision_, noise()), proof);
      const std::span<Comparison> gradients = of(Kind::Gradient);
      if (row.standing == Standing::Open && std::ranges::any_of(gradients, &Comparison::parts) &&
          std::ranges::none_of(of(Kind::Output), is_apart) && row.relative > limit::least_scale(precision_, feed)) {
        row.standing = Standing::Differs;
      }
      if (rules_->terms_.inferred_loss && is_apart(row) && !gradients.empty() &&
          std::ranges::none_of(gradients, is_apart)) {
        row.standing = Standing::Unjudged;
      }
    }
  }

  /// Puts the row in terms of increments. Returns whether one side left it as it was, while the other moved it so far.
  bool stood_still(Comparison& row, double far) const {
    const std::optional<Gap> moved = increments(row.key, *before_, *after_);
    if (!moved) return false;
    row.gap = *moved;
    return std::min(moved->reference(), moved->candidate()) == 0 && moved->distance() > far;
  }

  void judge_buffer(Comparison& row) const {
    if (row.standing != Standing::Differs || is_counter(row.key)) return;
    // A running mean follows the bias before it, which Adam moves by the sign of mere rounding.
    const auto biases = drift_by_size_.find(row.gap.elements);
    const double inherited = (2 * incoming(row.key).distance()) + (biases != drift_by_size_.end() ? biases->second : 0);
    const double length = row.gap.distance() / row.relative;
    const double agreement = limit::agreement(precision_, noise()) + (inherited / length);
    const double proof = limit::proof(precision_, noise()) + (inherited / length);
    if (row.relative <= agreement) return settle(row, agreement, proof);
    settle(row, agreement, stood_still(row, agreement * length) ? 0 : proof);
  }

  void judge_slot(Comparison& row, const std::set<std::string>& unused) const {
    const std::string name = Key::parse(row.key).name;
    // Zeros come with optimizer slots, which are harmless for as long as the parameter agrees.
    if (row.parts() && (unused.contains(name) || (is_one_sided(row) && row.gap.difference_squares == 0)))
      row.standing = Standing::Agrees;
    if (row.standing != Standing::Differs || is_counter(row.key)) return;

    const Precision format = std::max(storage(), stored_as(row.key));
    const double gradient = found_->gaps.contains("grad/" + name) ? outgoing("grad/" + name).relative() : forward_gap_;
    const double feed = gradient + incoming("param/" + name).relative();
    // Where a gradient is mere rounding, one side's may be any number of times the other's.
    const double length = std::max(row.gap.reference(), row.gap.candidate());
    row.relative = row.gap.distance() / length;
    // A slot may hold gradients that were normalised one by one, so that the smallest count as much as the largest.
    const auto update = found_->updates.find("param/" + name);
    const double spread = update != found_->updates.end()
                              ? std::sqrt(update->second.gradient_gap_squares /
                                          std::max<double>(1, static_cast<double>(update->second.whole.elements)))
                              : 0;
    const Gap earlier = incoming(row.key);
    const double inherited = (2 * earlier.distance()) + (((limit::kSlotMargin * feed) + (limit::kFeedMargin * spread)) *
                                                         (length + earlier.reference()));
    const double agreement = tolerance::of_value(format) + tolerance::of_increment(format) + (inherited / length);
    if (row.relative <= agreement) return settle(row, agreement, kNever);
    const double proof =
        std::max(10 * agreement, limit::jump_proof(format, is_moment(row.key) ? 0 : feed + earlier.relative()));
    settle(row, agreement, stood_still(row, agreement * length) ? 0 : proof);
  }

  void judge_updates() {
    std::unordered_map<std::string, double> feeds;
    std::set<std::string> wrong_slots;
    std::set<std::string> by_adam;
    for (const Comparison& row : of(Kind::Slot)) {
      const std::string name = Key::parse(row.key).name;
      feeds[name] = std::max(feeds[name], incoming(row.key).relative());
      if (row.parts()) wrong_slots.insert(name);
      if (row.key.ends_with("/exp_avg_sq") && row.standing <= Standing::Agrees) by_adam.insert(name);
    }
    std::vector<Comparison*> suspects;
    double least = 0;
    for (Comparison& row : of(Kind::Parameter)) {
      const auto found = found_->updates.find(row.key);
      if (found == found_->updates.end() || (row.standing != Standing::Identical && row.standing != Standing::Differs))
        continue;
      const Update& update = found->second;
      const std::string name = Key::parse(row.key).name;
      const Precision format = std::max(storage(), stored_as(row.key));
      const double gradient =
          of(Kind::Gradient).empty() ? std::max(forward_gap_, eps(precision_)) : outgoing("grad/" + name).relative();
      const double feed = std::max({gradient, feeds[name], std::min(incoming(row.key).relative(), eps(format))});
      // Adam and its kin follow smoothly from their moments, and each element's own gaps have been allowed for.
      const double proof =
          by_adam.contains(name) && !of(Kind::Gradient).empty() ? 10 * limit::least_scale(format, feed) : kNever;
      judge_update(row, update, format, feed,
                   wrong_slots.contains(name) ? 0 : std::min(proof, limit::jump_proof(format, feed)));
      // Where the gradient is mere rounding, the update says nothing of a factor.
      if (update.excess.elements == 0 || row.gap.elements != update.excess.elements ||
          row.gap.relative() <= limit::least_scale(format, feed))
        continue;
      suspects.push_back(&row);
      least = std::max(least, limit::least_scale(format, feed));
    }
    prove_by_factor(suspects, least);
  }

  /// A `proof` of zero says that a slot has been proved wrong.
  void judge_update(Comparison& row, const Update& update, Precision format, double feed, double proof) const {
    const Gap& whole = update.whole;
    rules_->updates_ += whole;
    const double length = std::max(whole.reference(), whole.candidate());
    const double rounding = tolerance::of_value(format) * std::sqrt(whole.origin_squares);
    // A few last bits that one side rounds away are no standstill.
    const bool still =
        std::min(whole.reference(), whole.candidate()) == 0 && update.excess.distance() > length / 2 && feed < 0.5;
    // The slots' own gap excuses an update, unless that is proved wrong itself.
    const bool all = still || (proof == 0 && whole.distance() > rounding + incoming(row.key).distance());
    const double apart = row.gap.difference_squares;
    row.gap = all || update.excess.elements == 0 ? whole : update.excess;
    row.gap.candidate_squares = whole.candidate_squares;
    row.gap.difference_squares = row.gap.difference_squares > 0 ? row.gap.difference_squares : apart;
    row.relative = length > 0 ? (all ? whole : update.excess).distance() / length : 0;
    if (row.standing == Standing::Identical && update.excess.elements == 0) {
      row.allowance = limit::agreement(format, eps(format));
    } else {
      settle(row, all ? 0 : limit::agreement(format, eps(format) + feed), all ? 0 : proof);
    }
  }

  void judge_average(Comparison& row) const {
    if (row.standing != Standing::Differs || is_counter(row.key)) return;
    const std::string name = Key::parse(row.key).name;
    const double length = row.gap.distance() / row.relative;
    const bool tracked = found_->gaps.contains("param/" + name) || found_->gaps.contains("buffer/" + name);
    double inherited = incoming(row.key).distance() + (tracked ? 0 : limit::agreement(precision_, noise()) * length);
    for (const char* source : {"param/", "buffer/"})
      inherited += outgoing(source + name).distance() + incoming(source + name).distance();
    const Precision format = std::max(storage(), stored_as(row.key));
    const double agreement = tolerance::of_value(format) + (inherited / length);
    if (row.relative <= agreement) return settle(row, agreement, kNever);
    const bool still = stood_still(row, agreement * length);
    const double wider = agreement + (tolerance::of_increment(format) * row.gap.reference() / length);
    settle(row, wider, still ? 0 : tracked ? limit::kEmaProof * wider : kNever);
  }

  /// What chaos, or a declared difference, could have brought about is no proof.
  void withdraw_proofs(bool excused) {
    const auto shows = [](const Comparison& row) {
      return is_apart(row) && (row.kind == Kind::Output || row.kind == Kind::Loss || row.kind == Kind::Buffer);
    };
    excused = excused && std::ranges::any_of(rows_, shows);
    std::set<std::string> missing;
    for (Comparison& row : rows_) {
      if (!row.parts()) continue;
      const bool absent = row.kind == Kind::Gradient && is_one_sided(row);
      if (absent && (!rules_->parted_ || rules_->missing_.contains(row.key))) {
        missing.insert(row.key);
      } else if (rules_->parted_ || (excused && row.kind >= Kind::Output && row.kind != Kind::Rate)) {
        row.standing = Standing::Open;
      }
    }
    rules_->missing_ = std::move(missing);
  }

  StoredRules* rules_;
  const Sides* before_;
  const Sides* after_;
  const Survey* found_;
  Precision precision_;
  Comparisons rows_;
  double drift_ = 0;  ///< the largest relative gap of any parameter or buffer, going in
  std::map<std::size_t, double> drift_by_size_;
  double forward_gap_ = 0;   ///< zero only if the states and the outputs are bit-equal
  double cancellation_ = 1;  ///< how much the loss magnifies a gap in the outputs
};

StoredRules::StoredRules(Terms terms, const Sides& initial) : terms_(terms) {
  keep_drift(survey({}, initial, terms.formats.storage));
}

void StoredRules::keep_drift(const Survey& found) {
  drift_.clear();
  for (const auto& [key, gap] : found.gaps) {
    if (is_state(kind_of(key))) drift_[key] = gap;
  }
}

Comparisons StoredRules::compare(const Sides& before, const Sides& after, Circumstances circumstances) {
  const Survey found = survey(before, after, terms_.formats.storage);
  Comparisons rows = Step(*this, before, after, found).judge(circumstances);
  keep_drift(found);
  if (terms_.follows) {
    for (auto& [key, gap] : drift_) gap.difference_squares = 0;
  } else if (std::ranges::any_of(rows, is_apart)) {
    part();
  }
  return rows;
}

double StoredRules::hidden_share() const {
  return updates_.reference_squares > 0
             ? tolerance::kStorageMargin * std::sqrt(updates_.rounding_squares) / updates_.reference()
             : 0;
}

}  // namespace lockstep
