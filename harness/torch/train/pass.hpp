#pragma once

#include <cstdint>
#include <vector>

#include "harness/torch/train/model.hpp"

namespace lockstep {

/// What a forward pass over some of a step's samples gives.
struct Pass {
  at::Tensor loss;  ///< these samples' share of the step's loss, added over the members
  Tensors rows;     ///< under output/ and noise/ keys, with a row a sample; in an ensemble, a column a member
};

/// How a forward pass is to be run.
struct ForwardOptions {
  at::Tensor stream;  ///< the key of its noise, an int64 scalar
  bool training = true;
  const detail::Overrides* overrides = nullptr;
  std::size_t turn = 0;

  static ForwardOptions of_step(const TrainingConfig& config, std::int64_t step);
  static ForwardOptions of_evaluation(const TrainingConfig& config, std::int64_t step);
};

/// One module's losses, undivided. A benchmark gets no rows.
Pass forward_member(const TrainingConfig& config, torch::nn::Module& member, const Batch& batch,
                    const ForwardOptions& options);

/// Every member in turn, with the sum of the losses divided by `weight`.
Pass forward(const TrainingConfig& config, const Model& model, const Batch& batch, const ForwardOptions& options,
             double weight);

/// The pass over a whole batch, detached, from the passes over its consecutive parts.
Pass join(const std::vector<Pass>& parts);

/// Takes the carried state out of a pass's rows.
Tensors take_carried(Pass& pass);
/// Writes that of the whole batch into the model's buffers.
void carry_over(const TrainingConfig& config, const Model& model, const Tensors& carried);

/// The evaluation pass under eval/ keys, with `average` in place of the parameters. The state is left as it was.
Tensors evaluate_with(const TrainingConfig& config, const Model& model, const Tensors& average, const Batch& batch,
                      std::int64_t step);

}  // namespace lockstep
