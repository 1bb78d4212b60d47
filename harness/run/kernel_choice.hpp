#pragma once

// Which kernels LibTorch may pick: one guard for checking, and one for timing. TF32 is off under both, so that it is
// only ever the mode `tf32` that uses it.

#include <ATen/Context.h>
#include <c10/util/Exception.h>

#include <mutex>
#include <set>
#include <string>

#include "harness/gpu/tf32.hpp"

namespace lockstep {

class KernelChoice {
 public:
  KernelChoice(const KernelChoice&) = delete;
  KernelChoice& operator=(const KernelChoice&) = delete;

 protected:
  struct Flags {
    bool deterministic;
    bool warn_only;
    bool fill_empty;
    bool cudnn_deterministic;
    bool cudnn_benchmark;

    static Flags current();
    void apply() const;
  };

  explicit KernelChoice(const Flags& flags) { flags.apply(); }
  ~KernelChoice() { before_.apply(); }

 private:
  Flags before_ = Flags::current();
  gpu::Tf32 tf32_{false};
};

/// While it lives, LibTorch picks the fastest kernels. From then on the process keeps the memory that it frees, as a
/// GPU's allocator does; glibc cannot undo that.
class Production final : KernelChoice {
 public:
  Production();
};

/// While it lives, LibTorch picks deterministic kernels. It collects the operators that have none, and LibTorch's
/// other warnings.
class Determinism final : KernelChoice, c10::WarningHandler {
 public:
  Determinism() : KernelChoice({.deterministic = true, .warn_only = true, .cudnn_deterministic = true}) {}

  /// cuBLAS repeats only with a fixed workspace, and reads the setting once. Call this before any use of CUDA.
  static void prepare_process();

  [[nodiscard]] const std::set<std::string>& exceptions() const { return exceptions_; }
  [[nodiscard]] const std::set<std::string>& warnings() const { return warnings_; }

 private:
  void process(const c10::Warning& warning) override;

  c10::WarningUtils::WarningHandlerGuard listening_{this};
  std::mutex mutex_;
  std::set<std::string> exceptions_;
  std::set<std::string> warnings_;
};

}  // namespace lockstep
