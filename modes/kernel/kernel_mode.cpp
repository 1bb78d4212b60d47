// The `kernel` mode: the ensemble's whole step, for all members, as one call.

#include "harness/torch/train/registry.hpp"
#include "modes/kernel/member_step.hpp"
#include "modes/kernel/operator.hpp"
#include "modes/vmap.hpp"

namespace lockstep {
namespace {

/// The kernel's memory. The members' own tensors, their gradients and their slots are views of it.
class FusedEnsemble {
 public:
  enum Part : std::uint8_t { Weights, Mean, Square, Gradients };

  void allocate(const TrainingConfig& config) {
    members_ = config.members;
    losses_ = at::zeros({at::divup(members_, kernel::kBlock) * kernel::kBlock},
                        at::TensorOptions(config.device).dtype(config.dtype()));
    for (at::Tensor& part : state_) part = losses_.new_zeros({kernel::kRows, losses_.numel()});
    no_outputs_ = losses_.new_empty({0});
  }

  /// As a stack of the members' tensors with so many dimensions: 2 for the weight, and 1 for the bias.
  [[nodiscard]] at::Tensor view(Part part, std::int64_t dimensions) const {
    const at::Tensor rows = state_.at(part).narrow(1, 0, members_).t();
    return dimensions == 2 ? rows.narrow(1, 0, 2).unsqueeze(1) : rows.narrow(1, 2, 1);
  }

  Pass step(const MicroBatch& micro_batch, const Adam& adam, bool recorded) {
    const at::Tensor& x = micro_batch.batch["x"];
    const at::Tensor outputs = recorded ? losses_.new_zeros({x.size(0), losses_.numel()}) : no_outputs_;
    kernel::ensemble_step(state_, losses_, outputs, x, micro_batch.weight, adam, ++steps);
    if (!recorded) return {.loss = losses_};
    return {.loss = losses_.narrow(0, 0, members_).sum(),
            .rows = {{"output/sample_loss", outputs.narrow(1, 0, members_)}}};
  }

  std::int64_t steps = 0;

 private:
  std::int64_t members_ = 0;
  std::array<at::Tensor, 4> state_;
  at::Tensor losses_;
  at::Tensor no_outputs_;
};

/// Shows the kernel's moments as Adam's slots. The kernel has taken the step by the time that this is asked to.
class KernelAdam final : public Optimizer {
 public:
  KernelAdam(const Recipe& recipe, const Tensors& stacks, FusedEnsemble& fused)
      : Optimizer(recipe, stacks), fused_(&fused) {}

  void step() override {}

  [[nodiscard]] Tensors state() const override {
    Tensors slots;
    if (fused_->steps == 0) return slots;
    for (const auto& [name, stack] : groups().front().parameters) {
      slots.set(name + "/step", at::scalar_tensor(fused_->steps, at::kLong));
      slots.set(name + "/exp_avg", fused_->view(FusedEnsemble::Mean, stack.dim() - 1));
      slots.set(name + "/exp_avg_sq", fused_->view(FusedEnsemble::Square, stack.dim() - 1));
    }
    return slots;
  }

  void load(const Tensors& /*slots*/) override {
    throw std::logic_error("the kernel combines with no mode that loads");
  }

 private:
  FusedEnsemble* fused_;
};

void install_kernel(Loop& loop) {
  FusedEnsemble& fused = loop.part<FusedEnsemble>();
  fused.allocate(loop.config);
  stack_the_members(loop);
  loop.part<Vmap>().stack.wrap([&fused](const auto& stack, const std::vector<at::Tensor>& each) {
    return fused.view(FusedEnsemble::Weights, each.front().dim()).copy_(stack(each));
  });
  loop.make_optimizer = [&] {
    for (const auto& [name, stack] : loop.parameters)
      stack.mutable_grad() = fused.view(FusedEnsemble::Gradients, stack.dim() - 1);
    loop.optimizer = std::make_unique<KernelAdam>(loop.config.scenario.recipe, loop.parameters, fused);
  };
  loop.zero_gradients = [] {};
  loop.differentiate = [&](const MicroBatch& micro_batch) {
    loop.schedule();
    Adam adam = std::get<Adam>(loop.config.scenario.recipe.optimizer);
    adam.lr = loop.optimizer->rate();
    return fused.step(micro_batch, adam, /*recorded=*/!loop.config.timed);
  };
}

const bool kHasKernel = add_mode({
    .name = "kernel",
    .reach = Reach::Step,
    .scenarios = {"ensemble"},
    .features = {Feature::FusesUpdate},
    .needs =
        [](const TrainingConfig& config) {
          return config.modes.size() > 1 ? "the kernel leaves nothing to another mode" : SkipReason();
        },
    .launches_cuda = true,
    .install = install_kernel,
});

}  // namespace

}  // namespace lockstep
