#include "tests/simulated_gpu/memory.hpp"

#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/alloc_cpu.h>
#include <c10/util/Synchronized.h>

#include <set>

#include "tests/simulated_gpu/devices.hpp"

namespace lockstep::simulated {
namespace {

class Allocation {
 public:
  static c10::DataPtr of(const c10::Storage& host, at::Device device) {
    constexpr std::uintptr_t kNeverMapped = std::uintptr_t{1} << 54U;
    // NOLINTNEXTLINE(performance-no-int-to-ptr): no one may follow it
    void* address = reinterpret_cast<void*>(reinterpret_cast<std::uintptr_t>(host.data()) | kNeverMapped);
    return {address, new Allocation(host, device), [](void* held) { delete static_cast<Allocation*>(held); }, device};
  }
  static const c10::Storage& behind(const at::Tensor& tensor) {
    return static_cast<const Allocation*>(tensor.storage().data_ptr().get_context())->host_;
  }

  Allocation(const Allocation&) = delete;
  Allocation& operator=(const Allocation&) = delete;
  ~Allocation() { ledger_->add(-bytes_); }

 private:
  Allocation(c10::Storage host, at::Device device) : host_(std::move(host)), ledger_(&Ledger::of(device)) {
    ledger_->add(bytes_);
  }

  c10::Storage host_;
  Ledger* ledger_;
  std::int64_t bytes_ = static_cast<std::int64_t>(host_.nbytes());
};

class DeviceAllocator final : public c10::Allocator {
 public:
  c10::DataPtr allocate(std::size_t bytes) override {
    const auto size = static_cast<std::int64_t>(bytes);
    return Allocation::of({c10::Storage::use_byte_size_t(), size, c10::GetDefaultCPUAllocator(), /*resizable=*/true},
                          resolved());
  }
  void copy_data(void* /*target*/, const void* /*source*/, std::size_t /*bytes*/) const override {
    TORCH_CHECK(false, "the simulated GPU copies no raw memory");
  }
};

c10::Allocator* const kAllocator = [] {
  auto* allocator = new DeviceAllocator;  // tensors may outlive static objects
  c10::SetAllocator(at::kCUDA, allocator);
  return allocator;
}();

class PinnedAllocator final : public c10::Allocator {
 public:
  static c10::Synchronized<std::set<const void*>>& blocks() {
    static auto* const kBlocks = new c10::Synchronized<std::set<const void*>>;
    return *kBlocks;
  }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = c10::alloc_cpu(bytes);
    blocks().withLock([&](auto& all) { all.insert(data); });
    return {data, data, release, at::kCPU};
  }
  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    default_copy_data(target, source, bytes);
  }

 private:
  static void release(void* data) {
    blocks().withLock([&](auto& all) { all.erase(data); });
    c10::free_cpu(data);
  }
};

void lay_out(const at::Tensor& tensor, const at::Tensor& like) {
  tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(),
                                                      std::optional(like.storage_offset()));
}

at::Tensor tensor_over(c10::Storage storage, c10::DispatchKey backend, const at::Tensor& like) {
  TORCH_CHECK(like.layout() == at::kStrided, "the simulated GPU has only dense tensors");
  at::Tensor made =
      at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(backend), like.dtype());
  lay_out(made, like);
  made._set_conj(like.is_conj());
  made._set_neg(like.is_neg());
  return made;
}

}  // namespace

Ledger& Ledger::of(at::Device device) {
  static auto* const kEach = new std::vector<Ledger>(device_count());
  return kEach->at(resolved(device).index());
}

void Ledger::add(std::int64_t bytes) {
  const std::int64_t now = held_ += bytes;
  for (std::int64_t most = peak_; now > most && !peak_.compare_exchange_weak(most, now);) {
  }
}

c10::Allocator* pinned_allocator() {
  static auto* const kPinned = new PinnedAllocator;
  return kPinned;
}

bool is_pinned(const void* data) {
  return PinnedAllocator::blocks().withLock([&](const auto& all) { return all.contains(data); });
}

at::Tensor twin_of(const at::Tensor& on_device) {
  return tensor_over(Allocation::behind(on_device), c10::DispatchKey::CPU, on_device);
}

at::Tensor adopted(const at::Tensor& twin, at::Device device) {
  return tensor_over({c10::Storage::use_byte_size_t(), twin.storage().nbytes(), Allocation::of(twin.storage(), device),
                      kAllocator, /*resizable=*/true},
                     c10::DispatchKey::CUDA, twin);
}

at::Tensor view_like(const at::Tensor& twin, const at::Tensor& on_device) {
  return tensor_over(on_device.storage(), c10::DispatchKey::CUDA, twin);
}

void catch_up(const at::Tensor& on_device, const at::Tensor& twin) {
  TORCH_CHECK(twin.storage().is_alias_of(Allocation::behind(on_device)),
              "the simulated GPU cannot give a tensor another storage");
  const c10::Storage& storage = on_device.storage();
  if (storage.nbytes() != twin.storage().nbytes()) {
    storage.set_data_ptr_noswap(Allocation::of(twin.storage(), on_device.device()));
    storage.set_nbytes(twin.storage().nbytes());
  }
  if (on_device.sizes() != twin.sizes() || on_device.strides() != twin.strides() ||
      on_device.storage_offset() != twin.storage_offset()) {
    lay_out(on_device, twin);
  }
}

}  // namespace lockstep::simulated
