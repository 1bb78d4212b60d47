#pragma once

#include <c10/core/Device.h>

#include <cstdint>
#include <lockstep/scenario.hpp>
#include <memory>
#include <string>
#include <vector>

#include "harness/trace/precision.hpp"

namespace lockstep {

class Group;

/// What the reference is told about a mode: the documented ways in which it departs from plain training.
struct Contract {
  /// Batch norm sees one of this many shards at a time, and the first shard's running statistics are kept.
  std::int64_t batch_norm_shards = 1;

  bool operator==(const Contract&) const = default;
};

/// One training with every setting decided. A trainer needs nothing else.
struct Job {
  detail::AnyScenario scenario;
  std::vector<std::string> modes;
  Size size = Size::Small;
  std::int64_t seed = 0;
  std::int64_t batch = 1;
  std::int64_t members = 1;
  bool ensemble = false;  ///< names begin with the member's number
  std::int64_t replicas = 1;
  bool distributed = false;      ///< each replica is a process
  const Group* group = nullptr;  ///< in such a process, its way to the others
  at::Device device = at::kCPU;
  Precision storage = Precision::Float32;
  Precision arithmetic = Precision::Float32;  ///< the coarsest format in the passes, where the storage is float32
  Contract contract;
  std::shared_ptr<const Images> images;  ///< null for synthetic ones
  bool timed = false;                    ///< a benchmark: a few full batches are made once and used in turn

  [[nodiscard]] at::ScalarType dtype() const { return storage == Precision::Float64 ? at::kDouble : at::kFloat; }
  [[nodiscard]] bool uses(const std::string& mode) const;

  /// Batch norm needs two values a channel, and a feature map may have shrunk to one pixel.
  [[nodiscard]] std::int64_t smallest_shard() const { return scenario.has.batch_norm ? 2 : 1; }

  /// Replicas take the GPUs in turn.
  [[nodiscard]] at::Device device_of(std::int64_t replica) const;
  /// Those that this process trains on.
  [[nodiscard]] std::vector<at::Device> devices() const;
};

}  // namespace lockstep
