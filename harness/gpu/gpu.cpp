#include "harness/gpu/gpu.hpp"

#ifdef LOCKSTEP_CUDA

#include <ATen/cuda/CUDAContext.h>
#include <ATen/cuda/CUDAGraph.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAGuard.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <fstream>
#include <regex>

#ifdef LOCKSTEP_NCCL
#include <torch/csrc/distributed/c10d/NCCLUtils.hpp>
#endif

namespace lockstep::gpu {
namespace {

std::string cuda_version(cudaError_t (*ask)(int*)) {
  int version = 0;
  C10_CUDA_CHECK(ask(&version));
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::string driver_version() {
  std::string line;
  std::getline(std::ifstream("/proc/driver/nvidia/version"), line);
  std::smatch release;
  std::regex_search(line, release, std::regex(R"( (\d+\.\d+(\.\d+)?) )"));
  return fmt::format("{} (for CUDA {})", release.empty() ? "unknown" : release.str(1),
                     cuda_version(cudaDriverGetVersion));
}

/// The allocator has no statistics until CUDA is initialised. Entry 0 is the sum over its pools.
auto bytes_on(at::Device device) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  return c10::cuda::CUDACachingAllocator::getDeviceStats(device.index()).allocated_bytes[0];
}

}  // namespace

std::int64_t count() { return c10::cuda::device_count(); }

std::string why_none() { return "there is no usable GPU"; }

Named<std::string> describe() {
  if (count() == 0) return {};
  std::vector<std::string> names;
  for (c10::DeviceIndex index = 0; index < count(); ++index)
    names.emplace_back(at::cuda::getDeviceProperties(index)->name);
  const at::CUDAHooksInterface& hooks = at::detail::getCUDAHooks();
  Named<std::string> facts{{"gpu", fmt::format("{}", fmt::join(names, ", "))},
                           {"driver", driver_version()},
                           {"cuda", cuda_version(cudaRuntimeGetVersion)},
                           {"cudnn", hooks.hasCuDNN() ? std::to_string(hooks.versionCuDNN()) : "none"},
                           {"nccl", "none"}};
#ifdef LOCKSTEP_NCCL
  facts.set("nccl", c10d::getNcclVersion());
#endif
  return facts;
}

std::string identity(at::Device device) {
  const auto& uuid = at::cuda::getDeviceProperties(device.index())->uuid.bytes;
  std::string text;
  for (const char byte : uuid) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
  return text;
}

std::int64_t allocated(at::Device device) { return bytes_on(device).current; }

std::int64_t peak(at::Device device) { return bytes_on(device).peak; }

void reset_peak(at::Device device) {
  at::globalContext().lazyInitDevice(at::kCUDA);
  c10::cuda::CUDACachingAllocator::resetPeakStats(device.index());
}

std::function<void()> capture(at::Device device, const std::function<void()>& warm_up,
                              const std::function<void()>& work) {
  const c10::cuda::CUDAGuard on_device(device);
  c10::cuda::device_synchronize();
  const c10::cuda::CUDAStreamGuard on_side_stream(c10::cuda::getStreamFromPool(false, device.index()));
  warm_up();
  c10::cuda::device_synchronize();

  const auto graph = std::make_shared<at::cuda::CUDAGraph>();
  graph->capture_begin();
  try {
    work();
  } catch (...) {
    // A stream that is left recording would fail every later case too.
    try {
      graph->capture_end();
    } catch (const c10::Error&) {  // only a consequence of the first error
    }
    throw;
  }
  graph->capture_end();
  return [graph] { graph->replay(); };
}

}  // namespace lockstep::gpu

#else

#include <stdexcept>

namespace lockstep::gpu {

std::int64_t count() { return 0; }
std::string why_none() { return "this build of lockstep has no CUDA"; }
Named<std::string> describe() { return {}; }
std::string identity(at::Device /*device*/) { throw std::logic_error(why_none()); }
std::int64_t allocated(at::Device /*device*/) { throw std::logic_error(why_none()); }
std::int64_t peak(at::Device /*device*/) { throw std::logic_error(why_none()); }
void reset_peak(at::Device /*device*/) { throw std::logic_error(why_none()); }
std::function<void()> capture(at::Device /*device*/, const std::function<void()>& /*warm_up*/,
                              const std::function<void()>& /*work*/) {
  throw std::logic_error(why_none());
}

}  // namespace lockstep::gpu

#endif
