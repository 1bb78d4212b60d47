#include "modes/flat_shards.hpp"

#include <ATen/ATen.h>

namespace lockstep {

FlatShards::FlatShards(const Tensors& tensors, const Group& group) : group_(&group) {
  std::int64_t end = 0;
  for (const auto& [name, tensor] : tensors)
    places_.set(name, {.start = std::exchange(end, end + tensor.numel()), .shape = tensor.sizes().vec()});
  slice_size_ = (end + group.size() - 1) / group.size();
}

at::Tensor FlatShards::tensor_in(const at::Tensor& buffer, const std::string& name) const {
  const Place& place = places_[name];
  return buffer.narrow(0, place.start, c10::multiply_integers(place.shape)).view(place.shape);
}

at::Tensor FlatShards::slice_of(const at::Tensor& buffer) const {
  return buffer.narrow(0, group_->rank() * slice_size_, slice_size_);
}

at::Tensor FlatShards::shard_in(const at::Tensor& slice, const std::string& name) const {
  const Place& place = places_[name];
  const std::int64_t first = place.start - (group_->rank() * slice_size_);
  return slice.slice(0, std::max<std::int64_t>(first, 0),
                     std::max<std::int64_t>(first + c10::multiply_integers(place.shape), 0));
}

bool FlatShards::holds(const Key& key, const at::Tensor& tensor) const {
  const bool follows = key.kind == Kind::Gradient || (is_state(key.kind) && key.kind != Kind::Buffer);
  const bool counts_steps = key.kind == Kind::OptimizerState && !tensor.is_floating_point();
  return follows && !counts_steps && places_.find(key.name) != nullptr;
}

Placement FlatShards::placement_of(const Key& key) const {
  return {.kind = Placement::Kind::Sharded, .shape = places_[key.name].shape};
}

at::Tensor FlatShards::shard_of(const Key& key, const at::Tensor& whole) const {
  const std::int64_t first = (group_->rank() * slice_size_) - places_[key.name].start;
  return whole.flatten().slice(0, std::max<std::int64_t>(first, 0), std::max<std::int64_t>(first + slice_size_, 0));
}

std::set<std::string> used_on_any_rank(const Named<bool>& used, const Group& group) {
  const at::Tensor counts = at::zeros({std::ssize(used)}, at::kInt);
  std::ranges::transform(used, counts.data_ptr<int>(), [](const auto& item) { return item.second ? 1 : 0; });
  group.all_reduce(counts);
  std::set<std::string> names;
  for (const int* count = counts.data_ptr<int>(); const auto& item : used) {
    if (*count++ > 0) names.insert(item.first);
  }
  return names;
}

}  // namespace lockstep
