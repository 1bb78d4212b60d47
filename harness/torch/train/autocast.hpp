#pragma once

#include <ATen/autocast_mode.h>

#include "harness/torch/train/config.hpp"

namespace lockstep {

/// While it lives, this thread's operators run under autocast in the training's arithmetic, if that has 16 bits. It
/// never clears the cache of casts, which all trainings in a process share.
class Autocast {
 public:
  Autocast(const TrainingConfig& config, bool cached) : device_(config.device.type()) {
    if (config.arithmetic >= Precision::Float16) set(true, dtype_of(config.arithmetic), cached);
  }
  Autocast(const Autocast&) = delete;
  Autocast& operator=(const Autocast&) = delete;
  ~Autocast() { set(enabled_, dtype_, cached_); }

 private:
  void set(bool enabled, at::ScalarType dtype, bool cached) const {
    at::autocast::set_autocast_enabled(device_, enabled);
    at::autocast::set_autocast_dtype(device_, dtype);
    at::autocast::set_autocast_cache_enabled(cached);
  }

  at::DeviceType device_;
  bool enabled_ = at::autocast::is_autocast_enabled(device_);
  at::ScalarType dtype_ = at::autocast::get_autocast_dtype(device_);
  bool cached_ = at::autocast::is_autocast_cache_enabled();
};

}  // namespace lockstep
