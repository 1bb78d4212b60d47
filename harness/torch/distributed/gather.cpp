#include "harness/torch/distributed/gather.hpp"

#include "harness/core/trace/key.hpp"
#include "harness/torch/train/records.hpp"

namespace lockstep {

Tensors gather(const Group& group, const Tensors& own, const Training& training) {
  using enum Placement::Kind;
  Tensors shared;
  Tensors cuts;  // each rank has those of its own micro-batches, under keys of their own
  for (const auto& [key, tensor] : own) {
    if (training.placement_of(key, tensor).kind != Owned) (kind_of(key) == Kind::Cut ? cuts : shared).set(key, tensor);
  }
  const Record record = as_record(shared);

  // A replica sends only what has other bits than rank 0's.
  nlohmann::json digests = nlohmann::json::object();
  for (const auto& [key, array] : record) {
    if (training.placement_of(key, own[key]).kind == Replicated) digests[key] = digest_of(array);
  }
  const nlohmann::json first = group.broadcast(Message{.fields = digests}).fields;
  Message sent{.fields = nlohmann::json::array()};
  for (const auto& [key, tensor] : group.rank() > 0 ? shared : Tensors()) {
    if (digests.contains(key) && first.value(key, nlohmann::json()) == digests[key]) {
      sent.fields.push_back(key);
    } else {
      sent.tensors.set(key, tensor);
    }
  }
  if (group.rank() > 0) sent.tensors.merge(cuts);
  const std::vector<Message> messages = group.gather(sent);
  if (messages.empty()) return {};

  std::vector<Record> ranks{record};
  Tensors whole = own;
  Placements placements;
  for (const auto& [key, tensor] : shared) placements.set(key, training.placement_of(key, tensor));
  for (const Message& message : std::span(messages).subspan(1)) {
    Record& theirs = ranks.emplace_back();
    for (const auto& [key, array] : as_record(message.tensors)) {
      if (kind_of(key) == Kind::Cut) {
        whole.set(key, message.tensors[key]);
        continue;
      }
      theirs.set(key, array);
      placements.set(key, training.placement_of(key, message.tensors[key]));
    }
    for (const nlohmann::json& key : message.fields) theirs.set(key, record[key]);
  }
  const auto is_joined = [&](const std::string& key) { return !digests.contains(key); };
  whole.merge(as_tensors(only(gather(ranks, placements), is_joined)));
  return whole;
}

}  // namespace lockstep
