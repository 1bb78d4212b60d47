#include "harness/core/calls/caller.hpp"

#include <fmt/format.h>

#include "harness/core/diff/side.hpp"
#include "harness/core/system/credentials.hpp"
#include "harness/core/trace/held.hpp"

namespace lockstep {
namespace {

Precision precision_named(std::string_view name) {
  for (const Precision each : {Precision::Float64, Precision::Tf32, Precision::Float16, Precision::BFloat16}) {
    if (name_of(each) == name) return each;
  }
  return Precision::Float32;
}

Record record_of(const nlohmann::json& places, const std::string& room) {
  Record record;
  for (const nlohmann::json& place : places) {
    Array array{.shape = place.at(1).get<std::vector<std::int64_t>>()};
    if (place.at(3).is_array()) {
      std::ranges::copy(place[3].get<std::vector<double>>(), array.allocate<double>());
    } else {
      const Precision stored = precision_named(place.at(2).get<std::string>());
      array.type = stored == Precision::Float64 ? Array::Type::Float64 : Array::Type::Float32;
      if (stored > Precision::Float32) array.widened_from = stored;
      const auto held = std::make_shared<Held>();
      held->room = room;
      held->number = place[3];
      array.held = held;
    }
    record.set(place.at(0), std::move(array));
  }
  return record;
}

}  // namespace

CallInput CallInput::redrawn(std::int64_t times) const {
  CallInput other = *this;
  other.draw += times;
  return other;
}

Caller::Caller(int channel, std::string room, bool adopts_state)
    : channel_(channel), room_(std::move(room)), facts_(ask({{"do", "begin"}, {"adopts_state", adopts_state}})) {}

std::vector<CallInput> Caller::inputs() const {
  constexpr std::array kKinds{"given", "again", "strides", "size", "larger", "smaller", "weights", "overlap"};
  std::vector<CallInput> inputs;
  for (const nlohmann::json& each : facts_.at("inputs")) {
    const auto kind = std::ranges::find(kKinds, each.at(1).get<std::string>()) - kKinds.begin();
    inputs.push_back(
        {.place = std::ssize(inputs),
         .example = each.at(0),
         .kind = static_cast<CallInput::Kind>(kind),
         .words = fmt::format("example {}{}", each[0].get<std::int64_t>(), each.at(2).get<std::string>())});
  }
  return inputs;
}

CallTrial Caller::whole(const CallInput& input) const { return trial("whole", input); }
CallTrial Caller::jittered(const CallInput& input) const { return trial("jittered", input); }
CallTrial Caller::pooled(const CallInput& input) const { return trial("pooled", input); }
CallTrial Caller::by_layers(const CallInput& input, double reach) const { return trial("layers", input, reach); }
nlohmann::json Caller::race() const { return ask({{"do", "time"}}); }

nlohmann::json Caller::ask(const nlohmann::json& request) const {
  nlohmann::json answer = ask_caller(channel_, request, [] { return false; });
  if (answer.contains("refused")) throw Refusal(answer["refused"], without_credentials(answer.at("error"), {}));
  return answer;
}

CallTrial Caller::trial(const char* work, const CallInput& input, double reach) const {
  CallTrial found{.facts = ask({{"do", work}, {"input", input.place}, {"draw", input.draw}, {"reach", reach}})};
  const nlohmann::json& records = found.facts.at("records");
  found.truth = record_of(records.at(0), room_);
  found.own = record_of(records.at(1), room_);
  found.candidate = record_of(records.at(2), room_);
  found.format = precision_named(found.facts.at("format").get<std::string>());
  found.decisions = decisions_in(found.truth);
  // Without cuts, the layers' rules would excuse all that comes after a decision.
  if (std::string_view(work) != "layers")
    found.truth = only(found.truth, [](const std::string& key) { return kind_of(key) != Kind::Cut; });
  return found;
}

}  // namespace lockstep
