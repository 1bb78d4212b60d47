#pragma once

#include <lockstep/recorder.hpp>

#include "harness/core/trace/header.hpp"
#include "harness/torch/train/model.hpp"

namespace lockstep {

/// The modules and optimizers of a user's loop, with their tensors under trace keys.
class Trainees {
 public:
  /// Throws std::invalid_argument if there is nothing to train, or two tensors would have one name.
  Trainees(const Recorder::Modules& modules, Recorder::Optimizers optimizers);

  [[nodiscard]] const Model& model() const { return model_; }
  [[nodiscard]] at::Device device() const { return model_.parameters.begin()->second.device(); }
  [[nodiscard]] std::size_t optimizer_count() const { return optimizers_.size(); }
  /// Throws std::invalid_argument for an optimizer that it was not given.
  [[nodiscard]] std::size_t place_of(const torch::optim::Optimizer& optimizer) const;
  [[nodiscard]] const Tensors& held_by(std::size_t optimizer) const { return held_[optimizer]; }

  [[nodiscard]] Tensors state() const;
  /// Takes each value that has the name and the shape of one of its tensors.
  void load(const Tensors& state) const;
  /// Everything becomes float64, and stays the same object.
  void widen() const;
  /// The order, formats and kinds of its tensors.
  void describe(Header& header) const;

 private:
  Model model_;
  Recorder::Optimizers optimizers_;
  std::vector<Tensors> held_;
  std::vector<Tensors> first_held_;  ///< by no earlier optimizer; the state for the others is not recorded
};

}  // namespace lockstep
