#include "harness/torch/distributed/gpu_transport.hpp"

#ifdef LOCKSTEP_NCCL
// From 2.16 on, the second backend is the only one.
#if __has_include(<torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>)
#include <torch/csrc/distributed/c10d/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::ProcessGroupNCCL;
#else
#include <torch/csrc/distributed/c10d/nccl2/ProcessGroupNCCL.hpp>
using NcclBackend = c10d::nccl2::ProcessGroupNCCL;
#endif
#endif

namespace lockstep {
namespace {

GpuTransport open_gpu_transport(const GpuTransport::Rank& rank) {
#ifdef LOCKSTEP_NCCL
  if (rank.own_gpus) {
    const auto options = NcclBackend::Options::create();
    options->timeout = rank.timeout;
    options->group_name = rank.group_name;
    return {
        .name = "NCCL",
        .type = c10d::ProcessGroup::BackendType::NCCL,
        .backend = c10::make_intrusive<NcclBackend>(rank.store, rank.gloo->getRank(), rank.gloo->getSize(), options)};
  }
#endif
  return {.name = "Gloo", .type = c10d::ProcessGroup::BackendType::GLOO, .backend = rank.gloo};
}

}  // namespace

std::function<GpuTransport(const GpuTransport::Rank&)>& gpu_transport_factory() {
  static std::function<GpuTransport(const GpuTransport::Rank&)> factory = open_gpu_transport;
  return factory;
}

}  // namespace lockstep
