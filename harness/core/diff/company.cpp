#include "harness/core/diff/company.hpp"

#include <ranges>

#include "harness/core/system/machine.hpp"
#include "harness/core/trace/layout.hpp"

namespace lockstep {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::int64_t kLeastFreeBytes = 400'000'000;
constexpr std::chrono::milliseconds kBetweenWatches(20);
/// A follower that has not begun to train after so long may be waiting for a port or a lock of its leader's.
constexpr std::chrono::seconds kPatience(30);
constexpr int kTimesTheLeader = 3;

}  // namespace

bool Company::is_alive(const std::filesystem::path& name) const {
  return std::ranges::any_of(members_, [&](const Member& member) { return member.part.name == name; });
}

void Company::join(Part part, const Starter& start) {
  if (is_alive(part.name)) return reach(part.name, part.first);
  const bool follows = part.leader && is_alive(*part.leader);
  if (follows) {
    reach(*part.leader, part.first);
    members_.remove_if([](const Member& member) {
      if (!member.part.is_guest) return false;
      for (const auto& trace : member.part.traces) std::filesystem::remove(trace / layout::kHeader);
      return true;
    });
  } else {
    release();
    withdraw(part.name);
    judged_ = part.first;
  }
  const bool takes_turns = follows || (allowed_ && !part.leader && !crowded_.contains(part.name));
  const Turn first{judged_, judged_, follows ? members_.front().start->reached() : Turn::kEnd};
  joined_ = Clock::now();
  Member& member = members_.emplace_back(Member{std::move(part), nullptr});
  try {
    member.start = start(takes_turns ? first : Turn(), takes_turns);
  } catch (...) {
    members_.pop_back();
    throw;
  }
  const std::vector<std::filesystem::path> traces = member.part.traces;
  advance(member, takes_turns ? judged_ : Turn::kEnd);
  if (!follows) leader_took_ = Clock::now() - joined_;
  if (!members_.empty()) held_[members_.front().part.name].insert(traces.begin(), traces.end());
}

void Company::reach(const std::filesystem::path& name, std::int64_t step) {
  if (!is_alive(name)) return;
  if (step > judged_) {
    judged_ = step;
    if (Member& leader = members_.front(); leader.start->reached() == Turn::kEnd) {  // it lingered for its last step
      leader.start->go({});
      return conclude(leader);
    }
    for (const Member& member : members_ | std::views::drop(1))
      member.start->tell({judged_, member.start->turn().until, member.start->turn().led});
  }
  for (const std::filesystem::path& each : {std::filesystem::path(members_.front().part.name), name}) {
    const auto member = std::ranges::find(members_, each, [](const Member& one) { return one.part.name; });
    if (member != members_.end() && member->start->reached() < step) advance(*member, judged_);
  }
}

void Company::advance(Member& member, std::int64_t until) {
  Member& leader = members_.front();
  const auto turn = [&] { return Turn{judged_, until, &member == &leader ? Turn::kEnd : leader.start->reached()}; };
  while (const std::optional<std::int64_t> needed = member.start->go(turn(), [&] { watch(member); })) {
    leader.start->go({judged_, *needed, Turn::kEnd}, [&] { watch(leader); });
    if (!leader.start->has_ended()) continue;
    if (leader.start->finished().status == 0) give_up();  // without a word, and with its tensors
    return conclude(leader);
  }
  if (member.start->has_ended()) conclude(member);
}

/// It has ended before it was released.
void Company::conclude(Member& member) {
  const bool leads = &member == &members_.front();
  const bool in_company = members_.size() > 1;
  const bool has_begun = member.start->has_begun();
  std::exception_ptr failure;
  try {
    member.part.conclude(*member.start);
  } catch (const Exhausted&) {
    if (in_company) give_up();
    failure = std::current_exception();
  } catch (const std::runtime_error&) {
    if (!leads && !has_begun) give_up();
    failure = std::current_exception();
  }
  members_.remove_if([&](const Member& each) { return (leads && failure) || &each == &member; });
  if (failure) std::rethrow_exception(failure);
  if (leads) release();
}

void Company::watch(const Member& running) {
  const Clock::time_point now = Clock::now();
  if (members_.size() < 2 || now - watched_ < kBetweenWatches) return;
  watched_ = now;
  const bool is_stuck = now - joined_ > kPatience + kTimesTheLeader * leader_took_ && !running.start->has_begun();
  const bool has_lost_one =
      std::ranges::any_of(members_, [&](const Member& each) { return &each != &running && each.start->has_ended(); });
  if (is_stuck || has_lost_one || available_memory() < kLeastFreeBytes) give_up();
}

void Company::give_up() {
  const Part leader = members_.front().part;
  for (const Member& member : members_) held_[leader.name].insert(member.part.traces.begin(), member.part.traces.end());
  disband();
  withdraw(leader.name);
  crowded_.insert(leader.name);
  throw Crowded{.all = leader.is_default};  // NOLINT(bugprone-std-exception-baseclass): see Crowded
}

void Company::withdraw(const std::filesystem::path& leader) {
  for (const std::filesystem::path& trace : held_[leader]) std::filesystem::remove(trace / layout::kHeader);
  held_.erase(leader);
}

void Company::rewind(const std::filesystem::path& leader, std::int64_t step) {
  if (is_alive(leader) && judged_ <= step) return;
  if (is_alive(leader)) disband();
  withdraw(leader);
}

void Company::release() {
  std::list<Member> leaving = std::exchange(members_, {});
  leaving.remove_if([](const Member& member) { return !member.part.finishes; });
  for (; !leaving.empty(); leaving.pop_front()) {
    leaving.front().start->go({});
    leaving.front().part.conclude(*leaving.front().start);
  }
}

}  // namespace lockstep
