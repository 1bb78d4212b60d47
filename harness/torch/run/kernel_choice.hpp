#pragma once

// Which kernels LibTorch may pick: one guard for checking, and one for timing. TF32 is off under both, so that it is
// only ever the mode `tf32` that uses it.

#include <ATen/Context.h>
#include <c10/util/Exception.h>

#include <mutex>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "harness/torch/gpu/tf32.hpp"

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

/// The same, but cuDNN does not try its algorithms out.
class Untuned final : KernelChoice {
 public:
  Untuned() : KernelChoice({}) {}
};

/// While it lives, LibTorch picks deterministic kernels. It collects the operators that ran without one, and LibTorch's
/// other warnings.
class Determinism final : KernelChoice, c10::WarningHandler {
 public:
  enum class Level : std::uint8_t {
    Warn,    ///< a GPU's attention stays as it is in production, where its backward pass does not repeat
    Strict,  ///< attention changes its algorithm, and an operator that has no deterministic kernel throws
  };

  explicit Determinism(Level level = Level::Warn)
      : KernelChoice({.deterministic = true, .warn_only = level == Level::Warn, .cudnn_deterministic = true}) {}

  /// cuBLAS repeats only with a fixed workspace, and reads the setting once. Call this before any use of CUDA.
  static void prepare_process();

  /// The operators that have no deterministic kernel.
  [[nodiscard]] std::vector<std::string> exceptions() const;
  /// Those that have one, but take it only at the strict level.
  [[nodiscard]] std::vector<std::string> only_if_strict() const;
  /// LibTorch's own words on both, which a rank passes on to its leader.
  [[nodiscard]] const std::set<std::string>& alerts() const { return alerts_; }
  [[nodiscard]] const std::set<std::string>& warnings() const { return warnings_; }

 private:
  void process(const c10::Warning& warning) override;
  [[nodiscard]] std::vector<std::string> named_before(std::string_view phrase) const;

  c10::WarningUtils::WarningHandlerGuard listening_{this};
  c10::WarningUtils::WarnAlways always_;  ///< or only a process's first case would hear of attention
  std::mutex mutex_;
  std::set<std::string> alerts_;
  std::set<std::string> warnings_;
};

}  // namespace lockstep
