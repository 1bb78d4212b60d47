#pragma once

#include "harness/core/engine/source.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/train/config.hpp"
#include "harness/torch/train/training.hpp"

namespace lockstep {

using MakeCandidate = std::function<std::unique_ptr<Training>(const TrainingConfig&)>;

/// A scenario that trains as it is asked, in this process or on its ranks. Its mode leads, and the plain reference
/// follows. While it lives, LibTorch picks deterministic kernels.
class LiveSource final : public Source {
 public:
  /// Which float64 runs are watched for operators that narrow them.
  enum class Watch : std::uint8_t {
    Enough,  ///< the candidate and the probes, which between them call every operator
    All,     ///< since each run is stored alone
    None,    ///< something else is watching the operators
  };

  LiveSource(TrainingConfig config, MakeCandidate make_candidate, Progress progress, Watch watch = Watch::Enough);

  [[nodiscard]] bool offers(const Run& /*run*/) const override { return true; }
  std::unique_ptr<Trainer> lead(const Run& run) override;
  std::unique_ptr<Follower> follow(const Run& run) override;
  std::optional<Judgement> audit(std::int64_t steps) override;
  [[nodiscard]] std::string why_unrepeatable() const override;

  /// What LibTorch has said of the runs so far.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  [[nodiscard]] TrainingConfig config_for(const Run& run) const;
  [[nodiscard]] bool repeats_only_if_strict() const;

  Determinism determinism_;
  TrainingConfig config_;
  MakeCandidate make_candidate_;
  Progress progress_;
  Watch watch_;
};

}  // namespace lockstep
