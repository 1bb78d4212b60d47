#include "harness/torch/gpu/cuda_runtime.hpp"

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

class Cuda final : public Runtime {
 public:
  [[nodiscard]] std::int64_t count() const override { return c10::cuda::device_count(); }

  [[nodiscard]] std::string why_none() const override {
    int driver = 0;
    if (cudaDriverGetVersion(&driver) != cudaSuccess || driver == 0 || driver / 1000 >= CUDART_VERSION / 1000)
      return "there is no usable GPU";
    return fmt::format("the driver is for CUDA {}, and this build needs CUDA {}", cuda_version(cudaDriverGetVersion),
                       CUDART_VERSION / 1000);
  }

  [[nodiscard]] Named<std::string> describe() const override {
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

  [[nodiscard]] std::string identity(at::Device device) const override {
    const auto& uuid = at::cuda::getDeviceProperties(device.index())->uuid.bytes;
    std::string text;
    for (const char byte : uuid) text += fmt::format("{:02x}", static_cast<unsigned char>(byte));
    return text;
  }

  [[nodiscard]] std::int64_t allocated(at::Device device) const override { return bytes_on(device).current; }

  [[nodiscard]] std::int64_t peak(at::Device device) const override { return bytes_on(device).peak; }

  void reset_peak(at::Device device) const override {
    at::globalContext().lazyInitDevice(at::kCUDA);
    c10::cuda::CUDACachingAllocator::resetPeakStats(device.index());
  }

  [[nodiscard]] Work capture(at::Device device, const Work& warm_up, const Work& work) const override {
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
};

}  // namespace

const Runtime* cuda_runtime() {
  static const Cuda cuda;
  return &cuda;
}

}  // namespace lockstep::gpu

#else

const lockstep::gpu::Runtime* lockstep::gpu::cuda_runtime() { return nullptr; }

#endif
