#include "harness/core/diff/round.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/core/judge/margins.hpp"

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
    launch({}, /*leads=*/true, 0, until);
  } catch (const std::runtime_error&) {
    // A script may well stop at weights that are NaN.
    if (!Pulses::read(pulses_of({}, /*leads=*/true)).non_finite) throw;
  }
  led_ = Pulses::read(pulses_of({}, /*leads=*/true));
  end_at(std::min(led_.steps(), led_.non_finite.value_or(until) + 1));
}

Round::~Round() {
  std::error_code goes_with_the_runner;
  for (const auto& home : {homes_.leader, homes_.follower}) std::filesystem::remove_all(home, goes_with_the_runner);
}

Pulses Round::follow(std::int64_t until) {
  launch({}, /*leads=*/false, 0, until);
  return Pulses::read(pulses_of({}, /*leads=*/false));
}

void Round::end_at(std::int64_t step) {
  std::erase_if(windows_, [&](const Window& window) { return window.start >= step; });
}

void Round::keep_only(const std::vector<Window>& wanted) {
  std::erase_if(windows_, [&](const Window& window) { return std::ranges::count(wanted, window) == 0; });
}

Run Round::as_stored(const Run& run) const { return cuts_in_default_ && run.has_only_cuts() ? Run() : run; }

Homes Round::homes_at(const Window& window, bool wanders) const {
  const std::string name = fmt::format("from-{}", window.start);
  return {.leader = homes_.leader / name, .follower = homes_.follower / (wanders ? "wandering" : "") / name};
}

std::filesystem::path Round::pulses_of(const Run& run, bool leads, bool wanders) const {
  return (leads ? homes_.leader : homes_.follower) / (wanders ? "wandering" : "") / run.folder() / "pulses";
}

void Round::launch(const Run& run, bool leads, std::int64_t from, std::int64_t until, bool wanders) {
  const std::filesystem::path pulses = pulses_of(run, leads, wanders);
  if (failures_.contains(pulses)) std::rethrow_exception(failures_[pulses]);
  if (wanders) std::filesystem::remove_all(pulses.parent_path());
  const bool doubles = cuts_in_default_ && run.folder().empty();
  const Run followed = as_stored(run.leader());
  nlohmann::json request = doubles ? Run{.cuts = true} : run;
  request.update({{"until", until}, {"pulses", pulses}, {"doubles", doubles}, {"wanders", wanders}});
  if (follows_another(run, leads)) request["led_pulses"] = pulses_of(followed, /*leads=*/true);
  request["windows"] = nlohmann::json::array();
  for (const Window& window : windows_) {
    if (window.start < from || window.start >= until) continue;
    nlohmann::json& places =
        request["windows"].emplace_back(places_of(run, followed, leads, homes_at(window, wanders)));
    places.update({{"start", window.start}, {"steps", window.end - window.start}});
  }
  try {
    pair_->runner->run_long(*(leads ? pair_->candidate : pair_->reference), request,
                            fmt::format("{}, for {} steps", wanders ? ", from other weights" : purpose_of(run), until));
  } catch (const std::runtime_error&) {
    failures_[pulses] = std::current_exception();
    throw;
  }
}

StoredSource Round::source(const Window& window, StoredSource* leader, Depth depth) {
  const bool leads = leader == nullptr;
  Producer producer =
      reruns_of(leader, [depth](const Run& run) { return depth >= (run.cuts ? Depth::Layers : Depth::Logic); });
  producer.cuts_in_default = cuts_in_default_;
  producer.write = [=, this](const Run& run, const std::filesystem::path&, const Trace*) {
    if (!failures_.contains(pulses_of(run, leads)) && std::filesystem::exists(pulses_of(run, leads))) {
      throw std::runtime_error(fmt::format("{}{}, did not get to step {}",
                                           (leads ? pair_->candidate : pair_->reference)->label, purpose_of(run),
                                           window.start));
    }
    launch(run, leads, window.start, windows_.back().end);
  };
  return StoredSource(leads ? homes_at(window).leader : homes_at(window).follower, std::move(producer));
}

CaseResult Round::judge(const Window& window, Depth depth) {
  StoredSource leader = source(window, nullptr, depth);
  StoredSource follower = source(window, &leader, depth);
  for (StoredSource* side : {&leader, &follower}) side->unfold(pair_->unfolded);
  CompareOptions options = pair_->compare;
  options.has_trained = true;
  return compare_traces(follower, leader, options);
}

Pulses Round::wander(std::int64_t until) {
  try {
    launch({}, /*leads=*/false, 0, until, /*wanders=*/true);
  } catch (const Exhausted&) {
    throw;
  } catch (const std::runtime_error&) {  // NOLINT(bugprone-empty-catch): it counts as far as it came
  }
  return Pulses::read(pulses_of({}, /*leads=*/false, /*wanders=*/true));
}

bool Round::carries_more(const Window& window) {
  try {
    launch({}, /*leads=*/false, window.start, window.start + 1, /*wanders=*/true);
    const Trace leader(homes_at(window).leader);
    Trace usual(homes_at(window).follower);
    Trace wandering(homes_at(window, /*wanders=*/true).follower);
    for (Trace* follower : {&usual, &wandering}) follower->borrow_from(leader);
    return are_apart(usual.read(0).taken, wandering.read(0).taken,
                     usual.header().precision.value_or(Precision::Float32));
  } catch (const Exhausted&) {
    throw;
  } catch (const std::runtime_error&) {
    return false;  // what was seen stands
  }
}

}  // namespace lockstep
