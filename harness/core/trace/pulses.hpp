#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// What a long run notes of every step, joined over its ranks. Each vector has an element a step. A number that was not
/// there, or not finite, is NaN.
struct Pulses {
  /// Of one number for each sample, which stands for one of its inputs.
  struct Samples {
    double sum = 0;
    double squares = 0;
    double count = 0;
  };

  std::vector<double> losses;
  std::vector<double> gradients;  ///< their norm
  std::vector<double> strides;    ///< how far a sample of the weights has moved since the step before
  std::vector<std::vector<double>> rates;
  std::vector<bool> skipped;
  std::vector<bool> repeats;    ///< it drew from a state of the generators that an earlier step had drawn from
  std::vector<bool> ends_late;  ///< only once the next step has had its passes
  std::map<std::string, std::vector<Samples>> inputs;
  /// For each way in which steps can be of another kind, such as their shapes, a number that stands for the kind.
  std::map<std::string, std::vector<std::uint32_t>> kinds;
  std::optional<std::int64_t> non_finite;     ///< the first step that left such weights
  std::optional<std::string> other_training;  ///< the file and line at which another optimizer has stepped

  [[nodiscard]] std::int64_t steps() const { return std::ssize(losses); }

  /// python/lockstep/_watch/pulse.py writes them, a line of JSON a step.
  static std::filesystem::path file_of(const std::filesystem::path& folder, std::int64_t rank);
  /// No steps, if the folder has no such files.
  static Pulses read(const std::filesystem::path& folder);
};

}  // namespace lockstep
