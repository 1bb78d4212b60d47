#include "modes/data_parallel.hpp"
#include "modes/faults/needs.hpp"

namespace lockstep {
namespace {

/// Reaches a module's protected list of parameters.
struct Registered : torch::nn::Module {
  static void forget_parameters(torch::nn::Module& module) { (module.*&Registered::parameters_).clear(); }
};

/// A Python replica keeps its weights as plain attributes, so its parameters() is empty.
void hide_parameters(Loop& loop) {
  loop.part<DataParallel>().replicate.wrap([](const auto& replicate, std::int64_t index) {
    Model replica = replicate(index);
    for (const auto& member : replica.members) member->apply(Registered::forget_parameters);
    return replica;
  });
}

/// Of all the replicas' initialisations, the first one's is what the model keeps.
void initialize_from_a_shard(Loop& loop) {
  loop.initialize.wrap(
      [&loop](const auto& initialize, const Batch& first) { initialize(split(first, loop.config.replicas).front()); });
}

void make_optimizer_first(Loop& loop) { std::swap(loop.wrap_model, loop.make_optimizer); }

const bool kHasDataParallelFaults = add_faults({
    {.name = "replica-parameters-hidden",
     .summary = "a replica lists no parameters, so a custom backward pass skips them (pytorch/pytorch#74426)",
     .shown_on = "flow/data-parallel",
     .causes = {Cause::MissingGradient},
     .needs = needs::both(needs::mode("data-parallel"),
                          needs::trait(&Traits::inner_backward, "a backward pass that calls parameters()")),
     .inject = hide_parameters},
    {.name = "replica-buffer-lost",
     .summary = "buffers advance only on a replica that is thrown away (pytorch/pytorch#11476)",
     .shown_on = "vgg16-bn/data-parallel",
     .causes = {Cause::StaleState, Cause::BatchStatistics},
     .needs = needs::both(needs::mode("data-parallel"), needs::batch_norm()),
     .inject = [](Loop& loop) { loop.part<DataParallel>().keep_buffers = [] {}; }},
    {.name = "clone-cuts-gradient",
     .summary = "replicas are deep copies with no link to the original (pytorch/pytorch#19540)",
     .shown_on = "vgg16/data-parallel",
     .causes = {Cause::MissingGradient},
     .needs = needs::mode("data-parallel"),
     .inject = [](Loop& loop) { loop.part<DataParallel>().reduce = [] {}; }},
    {.name = "actnorm-init-per-shard",
     .summary = "an initialisation from data sees one replica's shard only (rosinality/glow-pytorch#2)",
     .shown_on = "flow/data-parallel",
     .causes = {Cause::ForwardDiffers, Cause::InitialStateDiffers},
     .needs = needs::both(needs::replicas(),
                          needs::that([](const TrainingConfig& config) { return !!config.scenario.initialize; },
                                      "a scenario that initialises from data")),
     .inject = initialize_from_a_shard},
    {.name = "optimizer-before-wrapper",
     .summary = "the optimizer is made before the model is wrapped",
     .shown_on = "vgg16/data-parallel",
     .needs = needs::mode("data-parallel"),
     .inject = make_optimizer_first},
});

}  // namespace
}  // namespace lockstep
