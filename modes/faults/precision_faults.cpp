// Faults in autocast and loss scaling.

#include "harness/torch/train/interceptor.hpp"
#include "modes/amp.hpp"
#include "modes/faults/alter_micro_batch.hpp"
#include "modes/faults/needs.hpp"

namespace lockstep {
namespace {

/// What the cache then serves to each convolution. Newer releases have mended theirs (pytorch/pytorch#165068),
/// so this stands in for it.
void serve_detached_casts(Loop& loop) {
  loop.compute.wrap([&config = loop.config](const auto& compute, const std::function<void()>& work) {
    const auto cached = [&](const at::Tensor& tensor) {
      const bool weight = tensor.is_leaf() && tensor.requires_grad() && tensor.scalar_type() == at::kFloat;
      return weight ? tensor.detach().to(dtype_of(config.arithmetic)) : tensor;
    };
    const Interceptor cache([&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
      const bool convolution = op.schema().name() == "aten::conv2d";
      for (std::size_t i = stack.size() - op.schema().arguments().size(); convolution && i < stack.size(); ++i) {
        if (stack[i].isTensor() && stack[i].toTensor().defined()) stack[i] = cached(stack[i].toTensor());
      }
      op.callBoxed(stack);
    });
    compute(work);
  });
}

void clip_first(Loop& loop) {
  LossScaler& scaler = loop.part<LossScaler>();
  scaler.unscale_and_clip = [&scaler](const std::function<void()>& clip) {
    clip();
    scaler.unscale();
  };
}

/// The kernel is handed the scale, and divides by it without writing the gradients back.
void unscale_in_the_step_too(Loop& loop) {
  loop.update.wrap([&loop](const auto& update) {
    const std::vector<at::Tensor> gradients = gradients_of(loop.parameters).values();
    const auto scale = loop.part<LossScaler>().scale.item<double>();
    at::_foreach_div_(gradients, scale);
    update();
    at::_foreach_mul_(gradients, scale);
  });
}

void write_momentum_when_skipping(Loop& loop) {
  loop.part<LossScaler>().skip = [&loop] {
    for (const auto& [name, gradient] : gradients_of(loop.parameters)) {
      for (const auto& [which, slot] : loop.optimizer->state().under(name + "/")) {
        if (slot.dim() > 0) slot.add_(gradient);
      }
    }
  };
}

/// Angles that are computed in the format of the activations. Float64 keeps them exact.
void round_positions(const TrainingConfig& config, MicroBatch& micro_batch) {
  if (config.storage == Precision::Float64) return;
  micro_batch.batch.set("positions", micro_batch.batch["positions"].to(at::kBFloat16).to(at::kLong));
}

/// Autocast caches the casts of leaves only, and a dense layer or a normalised weight hands it none.
Needs cached_casts() {
  return needs::both(needs::that([](const TrainingConfig& config) { return config.has(Feature::Autocast); },
                                 "the mode amp-bf16 or amp-fp16"),
                     needs::that(
                         [](const TrainingConfig& config) {
                           return config.scenario.has.images && !config.scenario.has.inner_backward &&
                                  !config.has(Feature::ReplicaThreads) && !config.has(Feature::CapturesGraph) &&
                                  !config.has(Feature::StacksMembers);
                         },
                         "convolutions whose weights autocast caches"));
}

const bool kHasPrecisionFaults = add_faults({
    {.name = "autocast-cache-stale",
     .summary = "one autocast region spans the steps, and reuses the first casts (X-GenGroup/Flow-Factory#186)",
     .shown_on = "vgg16-bn/amp-bf16",
     .causes = {Cause::StaleState, Cause::ForwardDiffers},
     .first_step = 1,
     .needs = cached_casts(),
     .inject = [](Loop& loop) { loop.part<Amp>().leave = [] {}; }},
    {.name = "autocast-cache-no-grad",
     .summary = "a pass without gradients fills the cache with detached weights (pytorch/pytorch#112583)",
     .shown_on = "vgg16/amp-bf16",
     .causes = {Cause::MissingGradient},
     .needs = cached_casts(),
     .inject = serve_detached_casts},
    {.name = "clip-before-unscale",
     .summary = "clipping sees the scaled gradients (rwth-i6/returnn#1590)",
     .shown_on = "transformer/amp-fp16",
     .causes = {Cause::GradientScale},
     .needs = needs::both(needs::mode("amp-fp16"), needs::clipping()),
     .inject = clip_first},
    {.name = "unscale-twice",
     .summary = "the fused step divides by the loss scale again (Lightning-AI/pytorch-lightning#15501)",
     .shown_on = "transformer/amp-fp16+fused-optimizer",
     .causes = {Cause::UpdateScale, Cause::UpdateDiffers},
     .needs = needs::mode("amp-fp16"),
     .inject = unscale_in_the_step_too},
    {.name = "overflow-poisons-momentum",
     .summary = "a skipped step still writes its infinite gradient into the optimizer state (LibreYOLO/libreyolo#771)",
     .shown_on = "transformer/amp-fp16",
     .causes = {Cause::NonFinite},
     .first_step = LossScaler::kPlantedOverflow,
     .needs = needs::mode("amp-fp16"),
     .inject = write_momentum_when_skipping},
    {.name = "rotary-angles-in-bf16",
     .summary = "positions well above 256 round together (huggingface/transformers#29285)",
     .shown_on = "transformer/amp-bf16",
     .causes = {Cause::ForwardDiffers},
     .needs = needs::both(needs::mode("amp-bf16"), needs::trait(&Traits::attention, "rotary positions")),
     .inject = alter_micro_batch(round_positions)},
    {.name = "scaler-skips-first-steps",
     .summary = "a loss scale that starts too high skips steps until it has come down (facebookresearch/swav#47)",
     .shown_on = "ensemble/amp-fp16",
     .needs = needs::mode("amp-fp16"),
     .inject = [](Loop& loop) { loop.part<LossScaler>().scale.fill_(0x1p19); }},
});

}  // namespace
}  // namespace lockstep
