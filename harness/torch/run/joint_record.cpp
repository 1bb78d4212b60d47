#include "harness/torch/run/joint_record.hpp"

#include <fmt/format.h>

#include <string_view>

#include "harness/core/trace/key.hpp"
#include "harness/torch/run/records.hpp"
#include "harness/torch/train/data_loader.hpp"

namespace lockstep {
namespace {

/// A 64-bit hash of each tensor of the state, so that the ranks need not send what is equal.
nlohmann::json digests_of(const Tensors& record) {
  Tensors state;
  for (const auto& [key, tensor] : record) {
    if (is_state(kind_of(key))) state.set(key, tensor);
  }
  nlohmann::json digests = nlohmann::json::object();
  for (const auto& [key, array] : as_record(state)) {
    digests[key] = std::hash<std::string_view>()({static_cast<const char*>(array.data.get()), array.bytes()});
  }
  return digests;
}

}  // namespace

Tensors joint_record(const Group& group, const Tensors& own) {
  const nlohmann::json digests = digests_of(own);
  const nlohmann::json first = group.broadcast(Message{.fields = digests}).fields;
  const std::string replica = fmt::format("replica/{}/", group.rank());

  Message sent;
  for (const auto& [key, tensor] : own) {
    if (kind_of(key) <= Kind::Loss) sent.tensors.set(key, at::atleast_1d(tensor.detach()).cpu());
    if (digests.contains(key) && first.value(key, nlohmann::json()) != digests[key])
      sent.tensors.set(replica + key, tensor);
  }
  for (const auto& item : first.items()) {
    if (!digests.contains(item.key())) sent.tensors.set(replica + item.key(), at::empty({0}));
  }

  std::vector<Tensors> shards;
  for (const Message& message : group.gather(sent)) shards.push_back(message.tensors);
  if (shards.empty()) return {};
  Tensors record = own;
  record.merge(join(shards));
  if (const at::Tensor* losses = record.find("loss")) record.set("loss", losses->sum());
  for (const Tensors& shard : shards) record.merge(shard.under("replica/"), "replica/");
  return record;
}

}  // namespace lockstep
