#include "harness/torch/distributed/gather.hpp"

#include "harness/core/trace/key.hpp"
#include "harness/torch/train/records.hpp"

namespace lockstep {
namespace {

using PlacementOf = std::function<Placement(const std::string& key, const at::Tensor& tensor)>;

/// No other copy of it counts, so it need not be looked at.
bool first_one_counts(const std::string& key, const Placement& placement) {
  return placement.kind == Placement::Kind::Owned && !holds_state(key);
}

Tensors gather_along(const Group& group, const Tensors& own, const PlacementOf& placement_of) {
  // A rank sends only what the first one lacks, or has with other bits.
  Record record;
  Placements placements;
  nlohmann::json digests = nlohmann::json::object();
  for (const auto& [key, tensor] : own) {
    const Placement placement = placement_of(key, tensor);
    if (first_one_counts(key, placement)) {
      digests[key] = 0;
      continue;
    }
    placements.set(key, placement);
    record.merge(as_record({{key, tensor}}));
    if (placement.kind == Placement::Kind::Replicated || placement.kind == Placement::Kind::Owned)
      digests[key] = digest_of(record[key]);
  }
  const nlohmann::json first = group.broadcast(Message{.fields = digests}).fields;
  Message sent{.fields = nlohmann::json::array()};
  for (const auto& [key, tensor] : group.rank() > 0 ? own : Tensors()) {
    if (!digests.contains(key) || first.value(key, nlohmann::json()) != digests[key]) {
      sent.tensors.set(key, tensor);
    } else if (record.find(key) != nullptr) {
      sent.fields.push_back(key);
    }
  }
  const std::vector<Message> messages = group.gather(sent);
  if (messages.empty()) return {};

  std::vector<Record> ranks{record};
  Tensors whole = own;
  for (const Message& message : std::span(messages).subspan(1)) {
    Record& theirs = ranks.emplace_back();
    for (const auto& [key, tensor] : message.tensors) {
      if (const Placement placement = placement_of(key, tensor); !first_one_counts(key, placement)) {
        theirs.merge(as_record({{key, tensor}}));
        placements.set(key, placement);
      } else if (whole.find(key) == nullptr) {
        whole.set(key, tensor);
      }
    }
    for (const nlohmann::json& key : message.fields) theirs.set(key, record[key]);
  }
  const auto is_joined = [&](const std::string& key) { return !digests.contains(key); };
  for (const auto& [text, tensor] : as_tensors(only(gather(ranks, placements), is_joined))) {
    Key key = Key::parse(text);
    if (key.kind == Kind::Replica) key.part = std::to_string(group.rank_in_job(std::stoi(key.part)));
    whole.set(key.text(), tensor);
  }
  return whole;
}

}  // namespace

Tensors gather(const Group& job, const Mesh& mesh, Tensors own, const Training& training) {
  for (const auto& item : mesh) {
    const Group& group = job.along(mesh, item.first);
    own = gather_along(group, own, [&](const std::string& key, const at::Tensor& tensor) {
      return kind_of(key) == Kind::Replica ? Placement{.kind = Placement::Kind::Owned}
                                           : training.placement_of(item.first, key, tensor);
    });
    if (group.rank() > 0) break;
  }
  return own;
}

}  // namespace lockstep
