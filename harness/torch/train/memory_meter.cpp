#include "harness/torch/train/memory_meter.hpp"

#include <c10/core/CPUAllocator.h>

#include <mutex>
#include <unordered_map>

#include "harness/torch/gpu/gpu.hpp"

namespace lockstep {
namespace {

/// LibTorch's own allocator, with a ledger. Either can free what the other gave out.
class Ledger final : public c10::Allocator {
 public:
  /// Tensors keep a pointer to their allocator, so it is never destroyed.
  static Ledger& get() {
    static auto* const ledger = new Ledger;
    return *ledger;
  }

  void open() {
    const std::scoped_lock lock(mutex_);
    sizes_.clear();
    held_ = peak_ = 0;
    c10::SetCPUAllocator(this);
  }
  void close() const { c10::SetCPUAllocator(usual_); }
  [[nodiscard]] std::int64_t held() const { return held_; }
  [[nodiscard]] std::int64_t peak() const { return peak_; }

  c10::DataPtr allocate(std::size_t bytes) override {
    void* data = usual_->raw_allocate(bytes);
    const std::scoped_lock lock(mutex_);
    held_ += sizes_[data] = static_cast<std::int64_t>(bytes);
    peak_ = std::max(peak_, held_);
    return {data, data, release, at::kCPU};
  }
  [[nodiscard]] c10::DeleterFnPtr raw_deleter() const override { return release; }
  void copy_data(void* target, const void* source, std::size_t bytes) const override {
    usual_->copy_data(target, source, bytes);
  }

 private:
  static void release(void* data) {
    Ledger& ledger = get();
    const std::scoped_lock lock(ledger.mutex_);
    if (const auto entry = ledger.sizes_.extract(data)) ledger.held_ -= entry.mapped();
    ledger.usual_->raw_deallocate(data);
  }

  c10::Allocator* usual_ = c10::GetCPUAllocator();
  std::mutex mutex_;
  std::unordered_map<void*, std::int64_t> sizes_;
  std::int64_t held_ = 0;
  std::int64_t peak_ = 0;
};

}  // namespace

MemoryMeter::MemoryMeter(const std::vector<at::Device>& devices) {
  for (const at::Device device : devices) {
    if (!device.is_cuda()) continue;
    gpu::runtime().reset_peak(device);
    gpus_.push_back(device);
  }
  if (gpus_.empty()) Ledger::get().open();
}

MemoryMeter::~MemoryMeter() {
  if (gpus_.empty()) Ledger::get().close();
}

std::int64_t MemoryMeter::bytes() const {
  return gpus_.empty() ? Ledger::get().held() : gpu::runtime().allocated(gpus_.front());
}

std::int64_t MemoryMeter::peak_bytes() const {
  std::int64_t most = gpus_.empty() ? Ledger::get().peak() : 0;
  // cuBLAS takes a workspace for each new thread and stream, and keeps it. What is still held was not the tensors'.
  for (const at::Device device : gpus_)
    most = std::max(most, gpu::runtime().peak(device) - gpu::runtime().allocated(device));
  return most;
}

}  // namespace lockstep
