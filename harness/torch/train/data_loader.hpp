#pragma once

#include <cstdint>
#include <map>
#include <vector>

#include "harness/torch/train/config.hpp"

namespace lockstep {

/// In the batch of a scenario that carries state: each sample's place in the step's whole batch.
inline constexpr const char* kPlace = "place_in_batch";

/// A training's batches. An epoch is the start of a new shuffle: two full batches and a short one, so that a few steps
/// meet the rare events of a long run.
class DataLoader {
 public:
  static constexpr std::int64_t kStepsPerEpoch = 3;

  explicit DataLoader(const TrainingConfig& config) : config_(&config) {}

  /// The indices of a step's samples, under the shuffle of `seed`.
  at::Tensor samples(std::int64_t step, std::int64_t seed);

  /// Those samples with that step's augmentation, on the training's device.
  Batch batch(std::int64_t step, const at::Tensor& samples);

 private:
  [[nodiscard]] std::int64_t short_batch() const;

  const TrainingConfig* config_;
  std::int64_t shuffle_key_ = -1;
  std::vector<at::Tensor> shuffle_;
  std::map<std::int64_t, Batch> made_;
};

std::int64_t rows_of(const Batch& batch);

/// Consecutive shards whose sizes differ by one at most, the larger ones first.
std::vector<Batch> split(const Batch& batch, std::int64_t shards);

/// Undoes `split`, on the device of the first shard. A tensor that some shard lacks is left shorter.
Tensors join(const std::vector<Tensors>& shards);

}  // namespace lockstep
