// Plain training on one device, written to be read rather than to be fast. It shares no loop with the modes.

#include <torch/nn/utils/clip_grad.h>
#include <torch/utils.h>

#include "harness/torch/gpu/tf32.hpp"
#include "harness/torch/train/autocast.hpp"
#include "harness/torch/train/cuts.hpp"
#include "harness/torch/train/registry.hpp"
#include "harness/torch/train/stopwatch.hpp"

namespace lockstep {
namespace {

class PlainTrainer final : public ReferenceTraining {
 public:
  explicit PlainTrainer(TrainingConfig config)
      : config_(std::move(config)),
        loader_(config_),
        model_(Model::build(config_, config_.device, config_.seed)),
        optimizer_(optimizer_of(config_.scenario.recipe, model_.parameters, {}, config_.ensemble)) {
    if (config_.scenario.initialize) model_.initialize(config_, next_batch());
  }

  Tensors enter() override {
    Tensors state;
    state.merge(model_.parameters, "param/");
    state.merge(model_.buffers, "buffer/");
    state.merge(optimizer_->state(), "optim/");
    state.merge(evaluations_.kept(), "optim/");
    state.merge(average_, "ema/");
    return state;
  }

  Tensors step() override { return follow({}); }

  Tensors follow(const Tensors& leader) override {
    const Batch batch = next_batch();
    const gpu::Tf32 tensor_cores(perturbation_.lowered && config_.arithmetic == Precision::Tf32);
    std::optional<CutFollower> cuts;
    if (perturbation_.cuts) cuts.emplace(leader, *perturbation_.cuts);
    Pass pass = differentiate(batch, cuts ? &*cuts : nullptr);
    const Tensors carried = take_carried(pass);
    Tensors record;
    record.merge(batch, "input/");
    record.merge(pass.rows);
    record.set("loss", pass.loss);
    if (const auto norm = clip()) record.set("grad_norm", at::scalar_tensor(*norm, config_.dtype()));
    record.merge(gradients_of(model_.parameters), "grad/");
    if (cuts) record.merge(cuts->own());
    if (perturbation_.passes_only) {
      carry_over(config_, model_, carried);
      record.merge(model_.buffers, "buffer/");
      return record;
    }

    for (const auto& [name, parameter] : model_.parameters) {
      const at::Tensor* given = leader.find("grad/" + name);
      if (given != nullptr && parameter.grad().defined() && given->sizes() == parameter.sizes()) {
        const at::Tensor values = given->to(parameter.options());
        parameter.mutable_grad() = parameter.grad().is_sparse() ? values.sparse_mask(parameter.grad()) : values;
      }
    }
    const auto overflowed = [](const auto& item) { return !item.second.isfinite().all().template item<bool>(); };
    if (!config_.setup().may_skip(index_) || std::ranges::none_of(leader.under("grad/"), overflowed))
      update(batch, pass.loss, leader.under("optim/"));
    end_step(carried);
    record.set("lr", optimizer_->rates());
    record.merge(enter());
    return record;
  }

  Tensors evaluate() override {
    Tensors results = evaluate_with(config_, model_, average_, next_batch(), index_);
    results.merge(model_.parameters, "export/");
    return results;
  }

  double train(std::int64_t steps) override {
    return seconds_of(config_, [&] {
      for (std::int64_t step = 0; step < steps; ++step) {
        const Batch batch = next_batch();
        Pass pass = differentiate(batch);
        clip();
        update(batch, pass.loss);
        end_step(take_carried(pass));
      }
    });
  }

  void load(const Tensors& state, std::int64_t step, Perturbation perturbation) override {
    assign_with_shapes(model_.parameters, state.under("param/"));
    assign_with_shapes(model_.buffers, state.under("buffer/"));
    if (!perturbation.passes_only) optimizer_->load(state.under("optim/"));
    average_ = state.under("ema/").map([&](const at::Tensor& value) {
      return value.detach().to(config_.device, config_.dtype(), /*non_blocking=*/false, /*copy=*/true);
    });
    index_ = step;
    perturbation_ = std::move(perturbation);
  }

 private:
  Batch next_batch() {
    const Batch batch = loader_.batch(index_, loader_.samples(index_, config_.seed));
    return perturbation_.inputs ? batch.map(perturbation_.inputs) : batch;
  }

  Pass differentiate(const Batch& batch, CutFollower* cuts = nullptr) {
    Pass pass = run_passes(batch, cuts);
    pass.loss = pass.loss.detach();
    optimizer_->begin_turn(config_.turn_of(index_));
    optimizer_->schedule(config_.scenario.recipe.schedule(index_));
    coalesce_gradients(model_.parameters);
    if (perturbation_.loss_scale != 1)
      at::_foreach_div_(gradients_of(model_.parameters).map(values_of).values(), perturbation_.loss_scale);
    return pass;
  }

  Pass run_passes(const Batch& batch, CutFollower* cuts) {
    for (const auto& [name, parameter] : model_.parameters) parameter.mutable_grad().reset();
    const ForwardOptions options = ForwardOptions::of_step(config_, index_);
    const double weight = config_.weight_of(batch);
    const auto take = [&](const Batch& samples) {
      std::optional<Autocast> autocast;
      if (perturbation_.lowered) autocast.emplace(config_, /*cached=*/false);
      const auto run = [&] { return forward(config_, model_, samples, options, weight); };
      Pass pass = cuts != nullptr ? cuts->forward(model_, samples, run) : run();
      autocast.reset();
      (perturbation_.loss_scale == 1 ? pass.loss : pass.loss * perturbation_.loss_scale).backward();
      return pass;
    };
    if (config_.contract == Contract{}) return take(batch);

    // Every shard starts from the same running statistics. The first goes last, so that its own are the ones kept.
    const std::vector<Batch> shards = split(batch, config_.contract.batch_norm_shards);
    const Tensors buffers = copy_of(model_.buffers);
    std::vector<Pass> passes(shards.size());
    for (std::size_t shard = shards.size(); shard-- > 0;) {
      assign(model_.buffers, buffers);
      std::vector<Pass> parts;
      for (const Batch& part : split(shards[shard], config_.contract.batch_norm_micro_batches))
        parts.push_back(take(part));
      passes[shard] = join(parts);
    }
    return join(passes);
  }

  std::optional<double> clip() {
    const auto limit = config_.scenario.recipe.clip_norm;
    if (!limit) return std::nullopt;
    std::vector<at::Tensor> holders;  // LibTorch clips no sparse gradient
    for (const at::Tensor& parameter : model_.parameters.values()) {
      const bool sparse = parameter.grad().defined() && parameter.grad().is_sparse();
      holders.push_back(sparse ? at::empty_like(parameter.grad()._values()) : parameter);
      if (sparse) holders.back().mutable_grad() = parameter.grad()._values();
    }
    return torch::nn::utils::clip_grad_norm_(holders, *limit);
  }

  void update(const Batch& batch, const at::Tensor& loss, const Tensors& evaluations = {}) {
    const torch::NoGradGuard no_grad;
    if (!optimizer_->is_opaque()) return optimizer_->step();

    // Its state cannot be loaded. It stays the leader's, as long as it takes each step once, from the leader's values.
    if (perturbation_.probe) return;
    if (updated_at_ == index_) return assign(model_.saved(), updated_);
    const auto again = [&] {
      const at::Tensor later = differentiate(batch).loss;
      clip();
      return later;
    };
    optimizer_->closure = evaluations_.closure_for(model_.parameters, loss, again, evaluations);
    optimizer_->step();
    updated_at_ = index_;
    if (!config_.timed) updated_ = copy_of(model_.saved());
  }

  void end_step(const Tensors& carried) {
    const torch::NoGradGuard no_grad;
    const Recipe& recipe = config_.scenario.recipe;
    ++index_;
    carry_over(config_, model_, carried);
    if (const std::vector<std::string> reshaped = model_.after_update(config_); !reshaped.empty()) {
      if (!optimizer_->is_opaque() || !perturbation_.probe) optimizer_->forget(reshaped);
      average_ = without(average_, reshaped);
    }
    if (!recipe.ema_decay) return;
    for (const auto& [name, parameter] : model_.parameters) {
      if (const at::Tensor* mean = average_.find(name)) {
        mean->sub_((*mean - parameter) * (1 - *recipe.ema_decay));
      } else {
        average_.set(name, parameter.clone());
      }
    }
  }

  TrainingConfig config_;
  DataLoader loader_;
  Model model_;
  std::unique_ptr<Optimizer> optimizer_;
  Tensors average_;
  std::int64_t index_ = 0;
  Perturbation perturbation_;
  Evaluations evaluations_;
  std::int64_t updated_at_ = -1;  ///< the last step of an opaque optimizer, and what came of it
  Tensors updated_;
};

const bool kRegistered = [] {
  registry().reference = [](const TrainingConfig& config) { return std::make_unique<PlainTrainer>(config); };
  return true;
}();

}  // namespace
}  // namespace lockstep
