#pragma once

#include <lockstep/noise.hpp>
#include <map>

#include "harness/torch/recorder/counterparts.hpp"
#include "harness/torch/train/random_operators.hpp"

namespace lockstep {

/// The random draws of one step of a user's loop. A leader keeps its own, and a follower is given the leader's.
class ReplayedDraws {
 public:
  /// `leader` is what the leader's `for_followers` gave, and is nothing for a leader.
  ReplayedDraws(at::Device device, const std::optional<Tensors>& leader);

  /// Makes the call of an operator that may draw.
  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  [[nodiscard]] const Tensors& for_followers() const { return kept_; }
  /// Under trace keys: whether there was dropout, and the distributions that were sampled from.
  [[nodiscard]] Tensors record() const;
  /// Whether the two sides may have had other noise. Ask at the end of the step.
  [[nodiscard]] bool has_own_noise() const;

 private:
  /// The leader's draws of one operator and distribution.
  struct Kind {
    std::vector<at::Tensor> values;
    std::vector<at::Tensor> conditions;  ///< the input of dropout, or the tensor that gives the distribution
    std::vector<double> probabilities;   ///< of dropout
    Counterparts counterparts;
    std::map<std::vector<std::int64_t>, int> asked;  ///< how often, by the shape of a row
  };

  /// Keeps the draw, or returns the leader's for it. Undefined if it stays as it is.
  at::Tensor exchange(const std::string& name, const at::Tensor& values, const at::Tensor& condition,
                      double probability = 0);
  void draw(const c10::OperatorHandle& op, torch::jit::Stack& stack);

  at::Device device_;
  bool follows_;
  Tensors kept_;
  std::map<std::string, Kind> kinds_;
  std::vector<at::Tensor> generator_states_;  ///< after the latest draw that was seen
  bool own_noise_ = false;
  bool masks_ = false;
  bool lacks_masks_ = false;
  bool other_probability_ = false;
};

}  // namespace lockstep
