#include "harness/core/sources/pairing.hpp"

#include <fmt/format.h>

#include <algorithm>

namespace lockstep {
namespace {

using Files = std::vector<Fingerprints>;

/// A bad file is refused before any work, and even if the runs diverge before they get to it.
Files verified(const Trace& trace) {
  if (trace.header().steps == 0)
    throw std::runtime_error(
        fmt::format("{}/trace.json lists no step, so there is nothing to compare", trace.folder().string()));
  Files files;
  for (std::int64_t step = -1; step < trace.header().steps; ++step) files.push_back(trace.verify(step));
  return files;
}

/// Nothing, if one side does not say.
std::optional<bool> followed(const Files& follower, const Files& other, std::string Fingerprints::* which) {
  if (follower.front().leader.empty() || (other.front().*which).empty()) return std::nullopt;
  const auto [own, theirs] = std::ranges::mismatch(follower, other, {}, &Fingerprints::leader, which);
  return own == follower.end() || theirs == other.end();
}

void refuse_strangers(const Trace& reference, const Trace& candidate) {
  const auto trained = [&](const Trace& trace) {
    return only(trace.read(0).taken, [&](const std::string& key) {
      return (kind_of(key) == Kind::Gradient || kind_of(key) == Kind::Parameter) && reference.header().looks_for(key) &&
             candidate.header().looks_for(key);
    });
  };
  const Record plain = trained(reference);
  const Record fast = trained(candidate);
  if (std::ranges::any_of(plain, [&](const auto& item) { return fast.find(item.first) != nullptr; })) return;
  const auto example = [](const Record& record) {
    const auto found = std::ranges::find(record, Kind::Parameter, [](const auto& item) { return kind_of(item.first); });
    return found != record.end() ? found->first : "no parameter";
  };
  if (candidate.header().declares.contains(declared::kRerun)) {
    throw std::runtime_error(fmt::format(
        "the two sides train tensors of other names and shapes: the reference has {}, and the candidate {}. Both must "
        "build the same model, and give its own parameters to the optimizer, not a flat buffer",
        example(plain), example(fast)));
  }
  throw std::runtime_error(fmt::format(
      "{} and {} have nothing in common: no parameter or gradient has the same name in both (one has {}, the other {})",
      reference.folder().string(), candidate.folder().string(), example(plain), example(fast)));
}

}  // namespace

bool pair_traces(Trace& reference, Trace& candidate) {
  const Files plain = verified(reference);
  const Files fast = verified(candidate);
  if (reference.header().start != candidate.header().start) {
    throw std::runtime_error(fmt::format("{} and {} start at steps {} and {}; record both from the same step",
                                         reference.folder().string(), candidate.folder().string(),
                                         reference.header().start, candidate.header().start));
  }
  const std::optional<bool> led_by_candidate = followed(plain, fast, &Fingerprints::own);
  const std::optional<bool> led_by_reference = followed(fast, plain, &Fingerprints::own);
  const bool belong =
      led_by_candidate == true || led_by_reference == true || followed(plain, fast, &Fingerprints::leader) == true;
  if (!belong && (led_by_candidate.has_value() || led_by_reference.has_value())) {
    const Trace& follower = led_by_candidate.has_value() ? reference : candidate;
    const Trace& other = led_by_candidate.has_value() ? candidate : reference;
    throw std::runtime_error(
        fmt::format("{0} followed another run than {1}. Compare it with that run, or record it again following {1}",
                    follower.folder().string(), other.folder().string()));
  }
  if (led_by_reference == true && !reference.header().audit.empty()) {
    throw std::runtime_error(fmt::format("{0} leads and {1} follows, so {1} is the reference; name it first",
                                         reference.folder().string(), candidate.folder().string()));
  }
  if (reference.header().follows && led_by_candidate != false) {
    reference.borrow_from(candidate);
  } else if (candidate.header().follows && led_by_reference != false) {
    candidate.borrow_from(reference);
  }
  refuse_strangers(reference, candidate);
  return led_by_candidate == true;
}

}  // namespace lockstep
