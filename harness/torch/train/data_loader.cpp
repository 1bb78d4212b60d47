#include "harness/torch/train/data_loader.hpp"

#include <ATen/ATen.h>
#include <ATen/CPUGeneratorImpl.h>
#include <fmt/format.h>

#include <algorithm>
#include <stdexcept>

#include "harness/torch/data/hash.hpp"

namespace lockstep {

std::int64_t DataLoader::short_batch() const {
  // Four fifths of the default batch are 19 samples, which split unevenly over 2, 3 or 4 replicas.
  return config_->timed ? config_->batch
                        : std::max(config_->batch * 4 / 5, config_->shards() * config_->smallest_shard());
}

at::Tensor DataLoader::samples(std::int64_t step, std::int64_t seed) {
  const std::int64_t key = stream_key(seed, Purpose::Order, config_->timed ? 0 : step / kStepsPerEpoch);
  if (key != shuffle_key_) {
    const std::int64_t count = config_->images && config_->scenario.has.images ? config_->images->labels.size(0)
                                                                               : config_->scenario.defaults.samples;
    // In memory of its own, so that it does not count among the training's tensors.
    std::vector<std::int64_t> order(count);
    at::Tensor whole = at::from_blob(order.data(), {count}, at::kLong);
    at::randperm_out(whole, count, at::detail::createCPUGenerator(key));
    const std::int64_t used = ((kStepsPerEpoch - 1) * config_->batch) + std::min(short_batch(), config_->batch);
    shuffle_ = whole.index_select(0, at::arange(used, at::kLong) % count).split(config_->batch);
    shuffle_key_ = key;
  }
  return shuffle_[step % kStepsPerEpoch];
}

Batch DataLoader::batch(std::int64_t step, const at::Tensor& samples) {
  if (const auto found = made_.find(step % kStepsPerEpoch); found != made_.end()) return found->second;

  const at::Tensor stream = at::scalar_tensor(stream_key(config_->seed, Purpose::Batch, step), at::kLong);
  Draw draw({stream, samples, config_->dtype()}, config_->images.get());
  Batch batch{{"sample", samples}};
  if (!config_->scenario.carried.empty()) batch.set(kPlace, at::arange(samples.size(0), at::kLong));
  batch.merge(config_->scenario.batch(draw));
  for (const auto& [name, tensor] : batch) {
    if (!tensor.defined() || tensor.dim() == 0 || tensor.size(0) != samples.size(0)) {
      throw std::runtime_error(
          fmt::format("the batch's '{}' must have one row for each of the {} samples", name, samples.size(0)));
    }
  }
  batch = batch.map([&](const at::Tensor& tensor) { return tensor.to(config_->device); });
  if (config_->timed) made_[step % kStepsPerEpoch] = batch;
  return batch;
}

std::int64_t rows_of(const Batch& batch) { return batch["sample"].size(0); }

std::vector<Batch> split(const Batch& batch, std::int64_t shards) {
  std::vector<Batch> parts(shards);
  for (const auto& [name, tensor] : batch) {
    const std::vector<at::Tensor> pieces = tensor.tensor_split(shards);
    for (std::int64_t shard = 0; shard < shards; ++shard) parts[shard].set(name, pieces[shard]);
  }
  return parts;
}

Tensors join(const std::vector<Tensors>& shards) {
  Tensors whole;
  for (const auto& [name, first] : shards.front()) {
    std::vector<at::Tensor> pieces;
    for (const Tensors& shard : shards) {
      if (const at::Tensor* piece = shard.find(name)) pieces.push_back(piece->to(first.device()));
    }
    whole.set(name, at::cat(pieces));
  }
  return whole;
}

}  // namespace lockstep
