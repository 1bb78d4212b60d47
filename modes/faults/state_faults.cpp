// Faults in the update, the EMA and the checkpoint.

#include "modes/faults/needs.hpp"
#include "modes/fused_optimizer.hpp"
#include "modes/resume.hpp"

namespace lockstep {
namespace {

/// Such code picks the EMA's format by the model's, so a float64 run does not show it.
void keep_average_in_bf16(Loop& loop) {
  loop.update_average.then([&loop] {
    for (const auto& [name, mean] : loop.average) {
      if (mean.scalar_type() == at::kFloat) mean.copy_(mean.to(at::kBFloat16));
    }
  });
}

void save_with_average_swapped_in(Loop& loop) {
  loop.part<Resume>().collect.wrap([&loop](const auto& collect) {
    assign(loop.parameters, loop.average);
    return collect();
  });
}

void decouple_decay(Loop& loop) {
  loop.new_optimizer = [](Recipe recipe, const Tensors& parameters, const Tensors&) {
    if (auto* adam = std::get_if<Adam>(&recipe.optimizer)) adam->decoupled = true;
    return fused_optimizer(recipe, parameters);
  };
}

void add_coupled_decay(Recipe& recipe) {
  if (auto* adam = std::get_if<Adam>(&recipe.optimizer); adam != nullptr && adam->weight_decay == 0)
    adam->weight_decay = 0.01;
}

bool has_coupled_adam(const TrainingConfig& config) {
  const auto* adam = std::get_if<Adam>(&config.scenario.recipe.optimizer);
  return adam != nullptr && !adam->decoupled;
}

void freeze_rate(Loop& loop) {
  loop.schedule = [&loop] { loop.optimizer->schedule(loop.config.scenario.recipe.schedule(0)); };
}

bool has_schedule(const TrainingConfig& config) {
  return config.scenario.recipe.schedule(0) != config.scenario.recipe.schedule(1);
}

/// Undoes a part of what the loader did.
std::function<void(Loop&)> after_loading(void (*spoil)(Loop&)) {
  return [spoil](Loop& loop) {
    loop.part<Resume>().restore.wrap([&loop, spoil](const auto& restore, const Tensors& saved) {
      restore(saved);
      spoil(loop);
    });
  };
}

const bool kHasStateFaults = add_faults({
    {.name = "ema-in-bf16",
     .summary =
         "the EMA is kept in bfloat16, where its increments round to nothing (d8ahazard/sd_dreambooth_extension#1417)",
     .shown_on = "transformer/fused-optimizer",
     .causes = {Cause::StaleState},
     .needs = needs::both(needs::any_mode(), needs::ema()),
     .inject = keep_average_in_bf16},
    {.name = "ema-swap-not-undone",
     .summary = "saving leaves the averaged weights in the live model (harubaru/waifu-diffusion#31)",
     .shown_on = "transformer/resume",
     .causes = {Cause::StaleState},
     .first_step = Resume::kStep,
     .needs = needs::both(needs::mode("resume"), needs::ema()),
     .inject = save_with_average_swapped_in},
    {.name = "fused-decay-decoupled",
     .summary =
         "the fused Adam decays weights directly, and the plain one through the gradient (flagos-ai/FlagGems#4988)",
     .shown_on = "ensemble/fused-optimizer",
     .causes = {Cause::UpdateDiffers},
     .needs = needs::both(needs::mode("fused-optimizer"), needs::that(has_coupled_adam, "Adam, and not AdamW")),
     .inject = decouple_decay,
     .amend = add_coupled_decay},
    {.name = "graph-freezes-lr",
     .summary = "the update keeps the learning rate of its first run, as a captured graph does (tracel-ai/burn#5779)",
     .shown_on = "transformer/fused-optimizer",
     .causes = {Cause::LearningRate, Cause::UpdateScale},
     .first_step = 1,
     .needs = needs::both(needs::any_mode(), needs::that(has_schedule, "a scenario with a schedule")),
     .inject = freeze_rate},
    {.name = "resume-drops-moments",
     .summary = "the loader fills only the state that exists, and a new optimizer has none "
                "(KempnerInstitute/KempnerForge#115)",
     .shown_on = "transformer/resume",
     .causes = {Cause::StaleState},
     .first_step = Resume::kStep,
     .needs = needs::mode("resume"),
     .inject = after_loading([](Loop& loop) { loop.optimizer->restore({}); })},
    {.name = "resume-reshuffles-as-epoch-0",
     .summary = "the data order starts again from the first epoch's (huggingface/accelerate#4071)",
     .shown_on = "transformer/resume",
     .causes = {Cause::InputsDiffer},
     .first_step = Resume::kStep,
     .needs = needs::mode("resume"),
     .inject = after_loading([](Loop& loop) { loop.batches_taken %= DataLoader::kStepsPerEpoch; })},
    {.name = "resume-loses-rng",
     .summary = "the checkpoint omits the generator (vllm-project/speculators#1027)",
     .shown_on = "transformer/resume",
     .causes = {Cause::RandomStream},
     .first_step = Resume::kStep,
     .needs = needs::both(needs::mode("resume"), needs::noise()),
     .inject = after_loading([](Loop& loop) { loop.noise_drawn = 0; })},
});

}  // namespace
}  // namespace lockstep
