#include "tests/simulated_gpu/devices.hpp"

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <array>
#include <atomic>
#include <chrono>

#include "harness/torch/distributed/world.hpp"
#include "tests/simulated_gpu/graph.hpp"
#include "tests/simulated_gpu/memory.hpp"

namespace lockstep::simulated {
namespace {

constexpr int kMostDevices = 16;
constexpr c10::StreamId kPooledStreams = 32;

thread_local c10::DeviceIndex current_index = 0;
thread_local std::array<c10::StreamId, kMostDevices> current_streams{};

/// Devices, streams and events. An event is the time at which it was recorded.
class Guard final : public c10::impl::DeviceGuardImplInterface {
  using Moment = std::chrono::steady_clock::time_point;

 public:
  [[nodiscard]] c10::DeviceType type() const override { return at::kCUDA; }
  [[nodiscard]] c10::DeviceIndex deviceCount() const noexcept override { return device_count(); }
  [[nodiscard]] at::Device getDevice() const override { return resolved(); }
  void setDevice(at::Device device) const override { current_index = resolved(device).index(); }
  void uncheckedSetDevice(at::Device device) const noexcept override { setDevice(device); }
  [[nodiscard]] at::Device exchangeDevice(at::Device device) const override {
    return {at::kCUDA, std::exchange(current_index, resolved(device).index())};
  }

  [[nodiscard]] c10::Stream getStream(at::Device device) const override { return current_stream(device); }
  [[nodiscard]] c10::Stream getDefaultStream(at::Device device) const override {
    return c10::Stream(c10::Stream::DEFAULT, resolved(device));
  }
  [[nodiscard]] c10::Stream exchangeStream(c10::Stream stream) const override {
    const c10::Stream before = current_stream(stream.device());
    current_streams.at(before.device_index()) = stream.id();
    return before;
  }
  [[nodiscard]] bool queryStream(const c10::Stream& /*stream*/) const override { return true; }
  void synchronizeStream(const c10::Stream& /*stream*/) const override { refuse_while_capturing("a synchronisation"); }
  void synchronizeDevice(c10::DeviceIndex /*index*/) const override { refuse_while_capturing("a synchronisation"); }

  void record(void** event, const c10::Stream& /*stream*/, c10::DeviceIndex /*index*/,
              c10::EventFlag flag) const override {
    destroyEvent(*event, 0);
    *event = new Moment(flag != c10::EventFlag::PYTORCH_DEFAULT ? std::chrono::steady_clock::now() : Moment());
  }
  void destroyEvent(void* event, c10::DeviceIndex /*index*/) const noexcept override {
    delete static_cast<Moment*>(event);
  }
  void block(void* /*event*/, const c10::Stream& /*stream*/) const override {}
  bool queryEvent(void* /*event*/) const override { return true; }
  void synchronizeEvent(void* /*event*/) const override { refuse_while_capturing("a synchronisation"); }
  double elapsedTime(void* first, void* second, c10::DeviceIndex /*index*/) const override {
    const Moment start = *static_cast<Moment*>(first);
    const Moment end = *static_cast<Moment*>(second);
    TORCH_CHECK(start != Moment() && end != Moment(), "Both events must be created with timing enabled");
    return std::chrono::duration<double, std::milli>(end - start).count();
  }
};

/// As on CUDA, a seed gives other numbers than it does on the CPU.
class DeviceGenerator final : public c10::GeneratorImpl {
 public:
  explicit DeviceGenerator(at::Device device)
      : c10::GeneratorImpl(resolved(device), c10::DispatchKeySet(c10::DispatchKey::CUDA)) {}

  void set_current_seed(std::uint64_t seed) override { host.set_current_seed(~seed); }
  [[nodiscard]] std::uint64_t current_seed() const override { return ~host.current_seed(); }
  std::uint64_t seed() override { return ~host.seed(); }
  void set_offset(std::uint64_t offset) override { host.set_offset(offset); }
  [[nodiscard]] std::uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const c10::TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  [[nodiscard]] c10::intrusive_ptr<c10::TensorImpl> get_state() const override {
    return host.unsafeGetGeneratorImpl()->get_state();
  }

  at::Generator host = at::detail::createCPUGenerator(~c10::default_rng_seed_val);

 private:
  [[nodiscard]] c10::GeneratorImpl* clone_impl() const override {
    auto* copy = new DeviceGenerator(device());
    copy->host = host.clone();
    return copy;
  }
};

at::Generator new_generator(c10::DeviceIndex index) {
  return at::make_generator<DeviceGenerator>(at::Device(at::kCUDA, index));
}

const at::Generator& default_generator(c10::DeviceIndex index) {
  static const std::vector<at::Generator> kEach = [] {
    std::vector<at::Generator> each;
    for (c10::DeviceIndex next = 0; next < device_count(); ++next) each.push_back(new_generator(next));
    return each;
  }();
  return kEach.at(resolved({at::kCUDA, index}).index());
}

const Guard* const kGuard = new Guard;  // autograd's threads outlive static objects
const c10::impl::DeviceGuardImplRegistrar kGuardIsRegistered(at::kCUDA, kGuard);

}  // namespace

std::atomic<std::int64_t>& waits() {
  static std::atomic<std::int64_t> count = 0;
  return count;
}

c10::DeviceIndex device_count() {
  static const int kCount = std::min(number_from("LOCKSTEP_SIMULATED_GPUS").value_or(2), kMostDevices);
  return static_cast<c10::DeviceIndex>(kCount);
}

at::Device resolved(at::Device device) {
  TORCH_CHECK(device.is_cuda() && device.index() < device_count(), "CUDA error: invalid device ordinal");
  return device.has_index() ? device : at::Device(at::kCUDA, current_index);
}

c10::Stream current_stream(at::Device device) {
  device = resolved(device);
  return c10::Stream(c10::Stream::UNSAFE, device, current_streams.at(device.index()));
}

c10::Stream side_stream(at::Device device) {
  static std::atomic<c10::StreamId> given = 0;
  return c10::Stream(c10::Stream::UNSAFE, resolved(device), 1 + (given++ % kPooledStreams));
}

at::Generator host_generator(const std::optional<at::Generator>& given, at::Device device) {
  const at::Generator& generator = given && given->defined() ? *given : default_generator(device.index());
  TORCH_CHECK(generator.device().is_cuda(), "Expected a 'cuda' device type for generator but found '",
              generator.device().type(), "'");
  return generator.get<DeviceGenerator>()->host;
}

}  // namespace lockstep::simulated

namespace at {

/// LibTorch looks for this name.
struct CUDAHooks final : CUDAHooksInterface {
  explicit CUDAHooks(CUDAHooksArgs /*none*/) {}

  void init() const override {}
  [[nodiscard]] bool isBuilt() const override { return true; }
  [[nodiscard]] bool isAvailable() const override { return deviceCount() > 0; }
  [[nodiscard]] bool hasCUDA() const override { return isAvailable(); }
  [[nodiscard]] bool hasPrimaryContext(DeviceIndex /*index*/) const override { return true; }
  [[nodiscard]] DeviceIndex deviceCount() const override { return lockstep::simulated::device_count(); }
  [[nodiscard]] int getNumGPUs() const override { return deviceCount(); }
  [[nodiscard]] DeviceIndex getCurrentDevice() const override { return lockstep::simulated::resolved().index(); }
  [[nodiscard]] DeviceIndex current_device() const override { return getCurrentDevice(); }
  void deviceSynchronize(DeviceIndex index) const override { lockstep::simulated::kGuard->synchronizeDevice(index); }
  [[nodiscard]] Allocator* getPinnedMemoryAllocator() const override { return lockstep::simulated::pinned_allocator(); }
  [[nodiscard]] bool isPinnedPtr(const void* data) const override { return lockstep::simulated::is_pinned(data); }
  [[nodiscard]] const Generator& getDefaultGenerator(DeviceIndex index) const override {
    return lockstep::simulated::default_generator(index);
  }
  [[nodiscard]] Generator getNewGenerator(DeviceIndex index) const override {
    return lockstep::simulated::new_generator(index);
  }
};

REGISTER_CUDA_HOOKS(CUDAHooks);  // NOLINT: the macro's own code

}  // namespace at
