#pragma once

// A device's memory is a CPU storage behind a pointer on which the host faults.

#include <ATen/core/Tensor.h>

#include <atomic>

namespace lockstep::simulated {

/// The statistics of one device's allocator.
class Ledger {
 public:
  static Ledger& of(at::Device device);

  /// Negative to free.
  void add(std::int64_t bytes);
  void reset_peak() { peak_ = held_.load(); }
  [[nodiscard]] std::int64_t held() const { return held_; }
  [[nodiscard]] std::int64_t peak() const { return peak_; }

 private:
  std::atomic<std::int64_t> held_ = 0;
  std::atomic<std::int64_t> peak_ = 0;
};

/// Pinned memory is ordinary host memory that is known to have come from this allocator.
c10::Allocator* pinned_allocator();
bool is_pinned(const void* data);

/// The CPU tensor that shares a device tensor's memory.
at::Tensor twin_of(const at::Tensor& on_device);

/// Makes a CPU tensor's memory that of a device.
at::Tensor adopted(const at::Tensor& twin, at::Device device);

/// A view of a device tensor, laid out as this view of its twin.
at::Tensor view_like(const at::Tensor& twin, const at::Tensor& on_device);

/// Follows a kernel that has resized or restrided the twin.
void catch_up(const at::Tensor& on_device, const at::Tensor& twin);

}  // namespace lockstep::simulated
