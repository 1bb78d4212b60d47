#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <typeindex>

#include "harness/core/trace/key.hpp"
#include "harness/torch/data/overrides.hpp"
#include "harness/torch/train/cut_finder.hpp"
#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/evaluations.hpp"
#include "harness/torch/train/optimizer.hpp"
#include "harness/torch/train/pass.hpp"
#include "harness/torch/train/training.hpp"

namespace lockstep {

/// Some of a step's samples, and the copy of the model that is to take them.
struct MicroBatch {
  const Model* model;
  Batch batch;
  ForwardOptions options;
  double weight;     ///< what the sum of the losses is divided by: the weight of the whole step
  bool last = true;  ///< no more of the step's samples follow on this replica
};

/// A replaceable function of the loop.
template <class Signature>
class Stage;

template <class Result, class... Arguments>
class Stage<Result(Arguments...)> : public std::function<Result(Arguments...)> {
 public:
  using Function = std::function<Result(Arguments...)>;
  using Function::Function;

  /// Becomes `outer(inner, arguments...)`, where `inner` is what it was.
  void wrap(std::function<Result(const Function&, Arguments...)> outer) {
    *this = [inner = Function(*this), outer = std::move(outer)](Arguments... arguments) {
      return outer(inner, arguments...);
    };
  }

  /// Runs `action` after what it was.
  void then(std::function<void()> action) {
    wrap([action = std::move(action)](const Function& inner) {
      inner();
      action();
    });
  }
};

/// The one training step that all modes share. A mode replaces or wraps a few stages, and a fault does the same after
/// it, so modes combine and none knows of a fault. The reference has a loop of its own.
class Loop final : public Training {
 public:
  explicit Loop(TrainingConfig settings);

  /// Runs the set-up stages, once the modes are installed.
  void start();

  Tensors enter() override;
  Tensors step() override;
  Tensors evaluate() override;
  double train(std::int64_t steps) override;
  [[nodiscard]] Placement placement_of(Axis axis, const std::string& key, const at::Tensor& own) const override {
    return place(axis, Key::parse(key), own);
  }

  /// Under trace keys, and named after `parameters`.
  [[nodiscard]] Tensors state() const;
  /// The same, with the gradients.
  [[nodiscard]] Tensors loadable() const;

  /// A mode's own state and seams, made at first use.
  template <class Part>
  Part& part() {
    std::shared_ptr<void>& held = parts_[typeid(Part)];
    if (!held) held = std::make_shared<Part>();
    return *static_cast<Part*>(held.get());
  }

  const TrainingConfig config;
  DataLoader loader;
  Model model;
  Tensors parameters;  ///< what the optimizer holds: the model's, unless a mode has put others in their place
  std::unique_ptr<Optimizer> optimizer;
  Tensors average;
  std::int64_t index = 0;          ///< of the step being taken, or else the next
  std::int64_t batches_taken = 0;  ///< the place in the data
  std::int64_t noise_drawn = 0;    ///< the place in the noise of the forward pass
  detail::Overrides overrides;
  Unbatch unbatch;  ///< of a mode that runs its passes under vmap

  // Set-up, in this order.
  Stage<Model(at::Device)> make_model;  ///< also for any copies of it
  Stage<void()> build;
  Stage<void(const Batch& first)> initialize;
  Stage<void()> wrap_model;
  Stage<void()> shard_model;
  Stage<void()> make_optimizer;  ///< calls `new_optimizer`, once for each turn
  NewOptimizer new_optimizer = plain_optimizer;

  // A step, in this order.
  Stage<void()> between_steps;
  Stage<at::Tensor()> sample;                    ///< the indices of the step's samples
  Stage<Batch(const at::Tensor& samples)> draw;  ///< this process's part of them
  Stage<double(const Batch&)> weigh;             ///< the weight of the whole step, given this process's samples
  Stage<void()> zero_gradients;
  Stage<Pass(const MicroBatch&)> differentiate;  ///< `forward` and `backward_pass`; leaves gradients in `parameters`
  Stage<Pass(const MicroBatch&)> forward;
  Stage<void(const std::function<void()>&)> compute;  ///< runs the model's code, in `forward` and in any recomputation
  Stage<void(const MicroBatch&, const Pass&)> backward_pass;  ///< calls `backward`
  Stage<void(const at::Tensor& loss)> backward;
  Stage<void(const Tensors& rows)> carry;  ///< the state that this process's samples carry to the next step
  Stage<void()> clip;                      ///< calls `gradient_norm`, if the recipe clips
  Stage<at::Tensor(const Tensors& gradients)> gradient_norm;
  Stage<at::Tensor(const at::Tensor& own)> whole_loss;  ///< for an optimizer that asks
  Stage<void()> schedule;
  Stage<void()> update;
  Stage<void()> after_update;
  Stage<void()> update_average;

  /// Turns a record that is named after `parameters` into one that is named after the model.
  Stage<Tensors(const Tensors&)> unpack;
  /// How the ranks along an axis hold a tensor of such a record.
  Stage<Placement(Axis, const Key&, const at::Tensor& own)> place;
  /// Gives this rank the whole of each sharded tensor.
  Stage<Tensors(const Tensors&)> unshard;
  /// Overwrites the state, or the gradients, with whole values that are named after the model.
  Stage<void(const Tensors&)> load;
  Stage<void()> before_evaluation;
  /// The modules that a user would evaluate and save.
  Stage<Model()> exported;

 private:
  struct Taken {
    Batch batch;
    Pass pass;
    Tensors gradients;
    at::Tensor norm;
  };

  /// Leaves the clipped gradients in `parameters`.
  Pass evaluate_loss(const Batch& batch);
  Taken take_step();

  Tensors whole_;  ///< stand-ins for the parameters, as the model was built
  Evaluations evaluations_;
  at::Tensor norm_;
  std::map<std::type_index, std::shared_ptr<void>> parts_;
};

/// A loop whose steps something looks on at.
class WatchedLoop : public Training {
 public:
  explicit WatchedLoop(std::unique_ptr<Loop> loop) : loop_(std::move(loop)) {}

  Tensors enter() override { return loop_->enter(); }
  Tensors evaluate() override { return loop_->evaluate(); }
  double train(std::int64_t steps) override { return loop_->train(steps); }
  [[nodiscard]] Placement placement_of(Axis axis, const std::string& key, const at::Tensor& own) const override {
    return loop_->placement_of(axis, key, own);
  }

 protected:
  [[nodiscard]] Loop& loop() const { return *loop_; }

 private:
  std::unique_ptr<Loop> loop_;
};

}  // namespace lockstep
