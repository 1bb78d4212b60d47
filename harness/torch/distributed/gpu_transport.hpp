#pragma once

#include <chrono>
#include <functional>
#include <string>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/Store.hpp>

namespace lockstep {

/// What carries the tensors on a rank's GPU to the other ranks.
struct GpuTransport {
  /// What a rank knows when it opens one.
  struct Rank {
    c10::intrusive_ptr<c10d::Store> store;
    c10::intrusive_ptr<c10d::Backend> gloo;  ///< the job's, which gives the rank and the size too
    bool own_gpus;                           ///< no two ranks share one
    std::chrono::milliseconds timeout;
    std::string group_name;
  };

  std::string name;  ///< for the report
  c10d::ProcessGroup::BackendType type;
  c10::intrusive_ptr<c10d::Backend> backend;
};

/// NCCL if every rank has a GPU of its own, and else Gloo, since NCCL refuses two ranks on one. The tests' simulated
/// GPU replaces it.
std::function<GpuTransport(const GpuTransport::Rank&)>& gpu_transport_factory();

}  // namespace lockstep
