#include "harness/core/diff/round.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/core/judge/margins.hpp"
#include "harness/core/trace/layout.hpp"

namespace lockstep {
namespace {

/// Kind by kind, since a tensor that is mere rounding need not repeat on a GPU.
bool are_apart(const Record& one, const Record& other, Precision precision) {
  std::map<Kind, Gap> gaps;
  for (const auto& [key, array] : one) {
    const Array* theirs = other.find(key);
    if (theirs != nullptr && theirs->shape != array.shape) return true;
    if (theirs != nullptr) gaps[kind_of(key)] += measure(array, *theirs);
  }
  return std::ranges::any_of(gaps, [&](const auto& item) {
    return item.second.relative() > std::max(tolerance::pulses::kCarried, item.first > Kind::Loss ? eps(precision) : 0);
  });
}

}  // namespace

Round::Round(const TrainingPair& pair, std::vector<Window> windows, std::int64_t until, bool cuts_in_default)
    : pair_(&pair), windows_(std::move(windows)), cuts_in_default_(cuts_in_default), homes_(pair.runner->new_homes()) {
  try {
    survey(Who::Candidate, until);
  } catch (const std::runtime_error&) {
    // A script may well stop at weights that are NaN.
    if (!Pulses::read(pulses_of({}, Who::Candidate)).non_finite) throw;
  }
  led_ = Pulses::read(pulses_of({}, Who::Candidate));
  end_at(std::min(led_.steps(), led_.non_finite.value_or(until) + 1));
}

Round::~Round() {
  pair_->runner->company().disband();
  std::error_code goes_with_the_runner;
  for (const auto& home : {homes_.leader, homes_.follower}) std::filesystem::remove_all(home, goes_with_the_runner);
}

Pulses Round::follow(std::int64_t until) {
  survey(Who::Reference, until);
  return Pulses::read(pulses_of({}, Who::Reference));
}

void Round::end_at(std::int64_t step) {
  std::erase_if(windows_, [&](const Window& window) { return window.start >= step; });
}

bool Round::take(const std::vector<Window>& wanted) {
  const auto is_recorded = [&](const Window& window) { return std::ranges::count(windows_, window) > 0; };
  if (!pair_->takes_turns && !std::ranges::all_of(wanted, is_recorded)) return false;
  windows_ = wanted;
  return true;
}

Run Round::as_stored(const Run& run) const { return cuts_in_default_ && run.has_only_cuts() ? Run() : run; }

Homes Round::homes_at(const Window& window, Who who) const {
  const std::string name = fmt::format("from-{}", window.start);
  return {.leader = homes_.leader / name,
          .follower = homes_.follower / (who == Who::Wanderer ? "wandering" : "") / name};
}

std::filesystem::path Round::pulses_of(const Run& run, Who who) const {
  return (who == Who::Candidate ? homes_.leader : homes_.follower) / (who == Who::Wanderer ? "wandering" : "") /
         run.folder() / "pulses";
}

std::filesystem::path Round::name_of(const Run& run, Who who) const {
  return pulses_of(as_stored(run), who) += pair_->takes_turns ? "-in-turns" : "";
}

void Round::launch(const Run& run, Who who, std::int64_t from, std::int64_t until) {
  const bool leads = who == Who::Candidate;
  const bool wanders = who == Who::Wanderer;
  const std::filesystem::path pulses = from < until ? name_of(run, who) : pulses_of(run, who);
  if (failures_.contains(pulses)) std::rethrow_exception(failures_[pulses]);
  if (wanders) std::filesystem::remove_all(pulses.parent_path());
  const bool doubles = cuts_in_default_ && run.folder().empty();
  const Run followed = as_stored(run.leader());
  nlohmann::json request = doubles ? Run{.cuts = true} : run;
  request.update({{"until", until}, {"pulses", pulses}, {"doubles", doubles}, {"wanders", wanders}});
  Part part{.name = pulses,
            .first = from,
            .is_default = run.folder().empty(),
            .is_guest = wanders || run.variation.probe > 1};
  if (follows_another(run, leads)) {
    part.leader = name_of(followed, Who::Candidate);
    request["led_pulses"] = followed.folder().empty() ? pulses_of({}, Who::Candidate) : *part.leader;
  }
  request["windows"] = nlohmann::json::array();
  for (const Window& window : windows_) {
    if (window.start < from || window.start >= until) continue;
    nlohmann::json& places = request["windows"].emplace_back(places_of(run, followed, leads, homes_at(window, who)));
    places.update({{"start", window.start}, {"steps", window.end - window.start}});
    part.traces.emplace_back(places["trace"].get<std::string>());
  }
  try {
    pair_->runner->run_long(*(leads ? pair_->candidate : pair_->reference), request,
                            fmt::format("{}, for {} steps", wanders ? ", from other weights" : purpose_of(run), until),
                            pair_->takes_turns && from < until ? std::optional(part) : std::nullopt);
  } catch (const std::runtime_error&) {
    failures_[pulses] = std::current_exception();
    throw;
  }
}

StoredSource Round::source(const Window& window, StoredSource* leader, Depth depth) {
  const Who who = leader == nullptr ? Who::Candidate : Who::Reference;
  Company& company = pair_->runner->company();
  Producer producer =
      reruns_of(leader, [depth](const Run& run) { return depth >= (run.cuts ? Depth::Layers : Depth::Logic); });
  producer.cuts_in_default = cuts_in_default_;
  producer.write = [=, this](const Run& run, const std::filesystem::path& folder, const Trace*) {
    if (pair_->takes_turns || failures_.contains(name_of(run, who)) || !std::filesystem::exists(name_of(run, who)))
      launch(run, who, window.start, windows_.back().end);
    if (std::filesystem::exists(folder / layout::kHeader)) return;
    throw std::runtime_error(fmt::format("{}{}, did not get to step {}",
                                         (leader == nullptr ? pair_->candidate : pair_->reference)->label,
                                         purpose_of(run), window.start));
  };
  producer.reach = [=, this, &company](const Run& run, std::int64_t step) {
    company.reach(name_of(run, who), window.start + step);
  };
  producer.rewind = [=, this, &company](const Run& run) { company.rewind(name_of(run, who), window.start); };
  return StoredSource(leader == nullptr ? homes_at(window).leader : homes_at(window).follower, std::move(producer));
}

CaseResult Round::judge(const Window& window, Depth depth) {
  pair_->runner->company().rewind(name_of({}, Who::Candidate), window.start);
  StoredSource leader = source(window, nullptr, depth);
  StoredSource follower = source(window, &leader, depth);
  for (StoredSource* side : {&leader, &follower}) side->unfold(pair_->unfolded);
  CompareOptions options = pair_->compare;
  options.has_trained = true;
  if (pair_->takes_turns) options.turns = {.reach = [](std::int64_t) { return true; }, .release = [] {}};
  return compare_traces(follower, leader, options);
}

Pulses Round::wander(std::int64_t until) {
  try {
    survey(Who::Wanderer, until);
  } catch (const Exhausted&) {
    throw;
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it counts as far as it came
  }
  return Pulses::read(pulses_of({}, Who::Wanderer));
}

bool Round::carries_more(const Window& window) {
  try {
    pair_->runner->company().rewind(name_of({}, Who::Candidate), window.start);
    StoredSource leader = source(window, nullptr, Depth::Traces);
    StoredSource usual = source(window, &leader, Depth::Traces);
    launch({}, Who::Wanderer, window.start, window.start + 1);
    Trace wandering(homes_at(window, Who::Wanderer).follower);
    wandering.keep_up([](std::int64_t) {});
    wandering.borrow_from(leader.trace());
    return are_apart(usual.trace().read(0).taken, wandering.read(0).taken,
                     usual.trace().header().precision.value_or(Precision::Float32));
  } catch (const Exhausted&) {
    throw;
  } catch (const std::runtime_error&) {
    return false;  // what was seen stands
  }
}

}  // namespace lockstep
