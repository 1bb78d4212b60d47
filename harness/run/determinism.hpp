#pragma once

#include <ATen/Context.h>
#include <c10/util/Exception.h>

#include <mutex>
#include <set>
#include <string>

namespace lockstep {

/// While it lives, LibTorch picks deterministic kernels and keeps TF32 off. It collects the operators that have no
/// such kernel, and LibTorch's other warnings.
class Determinism final : c10::WarningHandler {
 public:
  Determinism();
  Determinism(const Determinism&) = delete;
  Determinism& operator=(const Determinism&) = delete;
  ~Determinism() override;

  [[nodiscard]] const std::set<std::string>& exceptions() const { return exceptions_; }
  [[nodiscard]] const std::set<std::string>& warnings() const { return warnings_; }

 private:
  struct Flags {
    bool deterministic;
    bool warn_only;
    bool fill_empty;
    bool cudnn_deterministic;
    bool cudnn_benchmark;
    bool cudnn_tf32;
    bool cublas_tf32;

    static Flags current();
    void apply() const;
  };

  void process(const c10::Warning& warning) override;

  Flags before_ = Flags::current();
  c10::WarningUtils::WarningHandlerGuard listening_{this};
  std::mutex mutex_;
  std::set<std::string> exceptions_;
  std::set<std::string> warnings_;
};

}  // namespace lockstep
