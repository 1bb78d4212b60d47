#pragma once

#include "harness/core/trace/key.hpp"
#include "harness/core/trace/placement.hpp"
#include "harness/torch/distributed/group.hpp"

namespace lockstep {

/// Tensors that lie end to end in one buffer, which is padded so that each rank has an equal slice of it. A rank's
/// shard of a tensor is the flat part that falls in its slice, and may be empty.
class FlatShards {
 public:
  FlatShards(const Tensors& tensors, const Group& group);

  /// Of the whole buffer, and of a slice.
  [[nodiscard]] std::int64_t size() const { return slice_size_ * group_->size(); }
  [[nodiscard]] std::int64_t slice_size() const { return slice_size_; }

  // Views.
  [[nodiscard]] at::Tensor tensor_in(const at::Tensor& buffer, const std::string& name) const;
  [[nodiscard]] at::Tensor slice_of(const at::Tensor& buffer) const;
  [[nodiscard]] at::Tensor shard_in(const at::Tensor& slice, const std::string& name) const;

  /// Whether this tensor of a record has one element for each of a parameter's, and the parameter is laid out here.
  [[nodiscard]] bool holds(const Key& key, const at::Tensor& tensor) const;
  [[nodiscard]] Placement placement_of(const Key& key) const;
  /// This rank's shard of a whole tensor that it `holds`.
  [[nodiscard]] at::Tensor shard_of(const Key& key, const at::Tensor& whole) const;

 private:
  struct Place {
    std::int64_t start;
    std::vector<std::int64_t> shape;
  };

  const Group* group_;
  Named<Place> places_;
  std::int64_t slice_size_ = 0;
};

/// The names of the parameters for which some rank has said `true`. One without a gradient on any rank must get none,
/// or weight decay and momentum would move it.
std::set<std::string> used_on_any_rank(const Named<bool>& used, const Group& group);

}  // namespace lockstep
