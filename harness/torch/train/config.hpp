#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <lockstep/scenario.hpp>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "harness/core/engine/run_spec.hpp"
#include "harness/core/trace/setup.hpp"
#include "harness/torch/train/formats.hpp"

namespace lockstep {

class Group;

inline constexpr std::int64_t kMostSamples = 10'000'000;

/// What the reference is told about a mode: the documented ways in which it departs from plain training.
struct Contract {
  /// Batch norm sees one of this many shards at a time, and the first shard's running statistics are kept.
  std::int64_t batch_norm_shards = 1;
  /// It sees each shard in this many consecutive parts, and every part moves the running statistics.
  std::int64_t batch_norm_micro_batches = 1;

  bool operator==(const Contract&) const = default;
};

/// For each random operator of LibTorch's own that a forward pass calls, the axis that runs over the samples, if one
/// does. It is found by whether the pass trains, by its turn, and by the number of draws before it.
using SampleAxes = std::map<std::tuple<bool, std::size_t, std::size_t>, std::optional<std::int64_t>>;

/// What a mode does that another mode or a fault must allow for. They ask for these, and never for a mode by name.
enum class Feature : std::uint8_t {
  Autocast,
  ScalesLoss,
  StacksMembers,   ///< `parameters` holds stacks, which vmap hands to the first member
  LaysOutWeights,  ///< the model's tensors become views of the mode's own memory
  ReplicaThreads,
  Reducer,  ///< c10d's, which averages gradients during the backward pass
  SyncsBatchNorm,
  CapturesGraph,
  RecomputesRegions,
  FusesAttention,
  FusesUpdate,    ///< with the passes, so that nothing can come between a gradient and its update
  ShardsWeights,  ///< the modules have their weights only while they compute
  Stages,         ///< each rank runs a part of the forward pass
  Checkpoints,    ///< it saves the training, and loads it again
  ReplacesForward,
  ReadsGradients,  ///< between the passes of one step
};

/// How the ranks along one axis of a mesh share the work. An earlier one is the inner axis, and is joined first.
enum class Axis : std::uint8_t {
  Shard,      ///< they split the batch and the state
  Tensor,     ///< they split the dense layers
  Stage,      ///< they split the model into consecutive parts
  Replicate,  ///< they split the batch
};

/// The axes of a distributed training, with the number of ranks along each.
using Mesh = std::map<Axis, std::int64_t>;

/// One training with every setting decided. A trainer needs nothing else.
struct TrainingConfig {
  detail::AnyScenario scenario;
  std::vector<std::string> modes;
  std::set<Feature> features;  ///< of all the modes
  Size size = Size::Small;
  std::int64_t seed = 0;
  std::int64_t batch = 1;
  std::int64_t members = 1;
  bool ensemble = false;  ///< names begin with the member's number
  std::int64_t replicas = 1;
  std::int64_t micro_batches = 1;  ///< of each replica's shard
  std::int64_t least_steps = 1;    ///< fewer do not reach what the mode is about
  Mesh mesh;
  bool distributed = false;      ///< each replica is a process
  const Group* group = nullptr;  ///< in such a process, its way to the others
  at::Device device = at::kCPU;
  Precision storage = Precision::Float32;
  Precision arithmetic = Precision::Float32;  ///< the coarsest format in the passes, where the storage is float32
  Contract contract;
  /// A mode that scales its loss skips a step that overflows. A check makes this step one of them.
  std::optional<std::int64_t> planted_overflow;
  SampleAxes stock_draws;
  bool audited = false;
  bool cuts = false;                     ///< its steps also have the tensors at each cut
  bool has_float64 = true;               ///< all of its modes can run in it
  std::shared_ptr<const Images> images;  ///< null for synthetic ones
  bool timed = false;                    ///< a benchmark: a few full batches are made once and used in turn

  [[nodiscard]] at::ScalarType dtype() const { return dtype_of(storage); }
  [[nodiscard]] bool has(Feature feature) const { return features.contains(feature); }
  /// The parts into which the replicas split a batch.
  [[nodiscard]] std::int64_t shards() const;
  /// The steps in which each optimizer has had its turn, and the place of the one that takes a step.
  [[nodiscard]] std::int64_t round() const;
  [[nodiscard]] std::size_t turn_of(std::int64_t step) const;
  /// What the rules may know of it.
  [[nodiscard]] Setup setup() const;
  /// Batch norm needs two values a channel, and a feature map may have shrunk to one pixel.
  [[nodiscard]] std::int64_t smallest_shard() const { return micro_batches * (scenario.has.batch_norm ? 2 : 1); }

  /// What these samples add to the divisor of the loss.
  [[nodiscard]] double weight_of(const Batch& samples) const;

  /// Replicas take the GPUs in turn.
  [[nodiscard]] at::Device device_of(std::int64_t replica) const;
  /// Those that this process trains on.
  [[nodiscard]] std::vector<at::Device> devices() const;
};

}  // namespace lockstep
