#pragma once

#include <cstdint>
#include <vector>

#include "harness/train/model.hpp"

namespace lockstep {

/// What a forward pass over some of a step's samples gives.
struct Pass {
  at::Tensor loss;  ///< these samples' share of the step's loss, added over the members
  Tensors rows;     ///< under output/ and noise/ keys, with a row a sample; in an ensemble, a column a member
};

/// How a forward pass is to be run.
struct Occasion {
  at::Tensor stream;  ///< the key of its noise, an int64 scalar
  bool training = true;
  const detail::Means* means = nullptr;

  static Occasion of_step(const Job& job, std::int64_t step);
  static Occasion of_evaluation(const Job& job, std::int64_t step);
};

/// One module's losses, undivided. A benchmark gets no rows.
Pass forward_member(const Job& job, torch::nn::Module& member, const Batch& batch, const Occasion& occasion);

/// Every member in turn, with the sum of the losses divided by `weight`.
Pass forward(const Job& job, const Model& model, const Batch& batch, const Occasion& occasion, double weight);

/// The pass over a whole batch, detached, from the passes over its consecutive parts.
Pass join(const std::vector<Pass>& parts);

/// The evaluation pass under eval/ keys, with `average` in place of the parameters. The state is left as it was.
Tensors evaluate_with(const Job& job, const Model& model, const Tensors& average, const Batch& batch,
                      std::int64_t step);

}  // namespace lockstep
