#include <ATen/CPUGeneratorImpl.h>

#include "modes/faults/needs.hpp"
#include "modes/vmap.hpp"

namespace lockstep {
namespace {

void optimize_the_originals(Loop& loop) {
  loop.wrap_model.then([&loop] { loop.parameters = loop.model.parameters; });
}

void average_members(Loop& loop) {
  loop.part<Vmap>().combine = [](const at::Tensor& losses) { return losses.mean(); };
}

/// Stacked weight matrices keep the values that they were allocated with.
void skip_initialiser(Loop& loop) {
  loop.part<Vmap>().stack.wrap([](const auto& stack, const std::vector<at::Tensor>& each) {
    at::Tensor stacked = stack(each);
    if (stacked.dim() < 3) return stacked;
    const at::Tensor placeholder = at::randn(stacked.sizes(), at::detail::createCPUGenerator(1)) * 0.02;
    return placeholder.to(stacked.options());
  });
}

void never_write_back(Loop& loop) {
  loop.part<Vmap>().write_back = [](const at::Tensor&, const at::Tensor&) {};
}

const bool kHasVmapFaults = add_faults({
    {.name = "stacked-copy-not-optimized",
     .summary = "the stack takes the gradient, while the optimizer holds the originals (pytorch/pytorch#120581)",
     .shown_on = "ensemble/vmap",
     .causes = {Cause::MissingGradient},
     .needs = needs::mode("vmap"),
     .inject = optimize_the_originals},
    {.name = "members-averaged",
     .summary = "the members' losses are averaged instead of added",
     .shown_on = "ensemble/vmap",
     .causes = {Cause::GradientScale},
     .needs = needs::both(
         needs::mode("vmap"),
         needs::that([](const TrainingConfig& config) { return config.members > 1; }, "two or more members")),
     .inject = average_members},
    {.name = "stacked-init-skipped",
     .summary = "the initialiser does not find the stacked weights (nicklashansen/tdmpc2#72)",
     .shown_on = "ensemble/vmap",
     .causes = {Cause::InitialStateDiffers},
     .needs = needs::mode("vmap"),
     .inject = skip_initialiser},
    {.name = "stack-not-written-back",
     .summary = "the stack is trained, and the modules that get saved are not",
     .shown_on = "ensemble/vmap",
     .causes = {Cause::StaleState},
     .first_step = 1,
     .needs = needs::mode("vmap"),
     .inject = never_write_back},
    {.name = "vmap-replaces-loop",
     .summary = "one batched product takes the place of many small ones (pytorch/pytorch#125534)",
     .shown_on = "ensemble/vmap",
     .needs = needs::mode("vmap")},
});

}  // namespace
}  // namespace lockstep
