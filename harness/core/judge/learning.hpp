#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// The losses of one seed's free runs, step by step.
struct Curves {
  std::int64_t seed = 0;
  std::vector<double> candidate;
  std::vector<double> reference;
  std::vector<double> control;  ///< the reference, from weights that differ by rounding
};

/// Whether a mode learns as well as the reference, over paired seeds.
struct Learning {
  enum class Answer : std::uint8_t { Same, Worse, UnstableReference, TooFewSeeds };
  struct Side {
    double final_loss = 0;  ///< the median over the seeds
    std::int64_t stalls = 0;
  };

  Answer answer = Answer::TooFewSeeds;
  std::string explanation;
  double p_value = 1;  ///< of so much worse a loss, if the mode learned the same
  Side candidate;
  Side reference;
  Side control;
  std::vector<Curves> runs;
};

constexpr std::string_view name_of(Learning::Answer answer) {
  return std::array{"learns-the-same", "learns-worse", "reference-unstable", "too-few-seeds"}.at(
      static_cast<std::size_t>(answer));
}

Learning judge_learning(std::vector<Curves> runs);

}  // namespace lockstep
