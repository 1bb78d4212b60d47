#include "modes/amp.hpp"

#include <c10/util/ScopeExit.h>

#include "harness/torch/distributed/group.hpp"
#include "harness/torch/train/autocast.hpp"
#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

/// GradScaler starts at 65,536, and would spend all the steps of a short check on coming down from there.
constexpr double kFirstScale = 128;
constexpr std::int64_t kGrowthInterval = 2000;

void install_autocast(Loop& loop) {
  Amp& amp = loop.part<Amp>();
  amp.leave = at::autocast::clear_cache;
  // A graph would keep the casts that it recorded, and threads would clear each other's.
  const bool cached = !loop.config.has(Feature::CapturesGraph) && !loop.config.has(Feature::ReplicaThreads);
  loop.compute.wrap([&loop, &amp, cached](const auto& compute, const std::function<void()>& work) {
    const Autocast region(loop.config, cached);
    const auto leave = c10::make_scope_exit([&] { amp.leave(); });
    compute(work);
  });
}

void install_scaler(Loop& loop) {
  const TrainingConfig& config = loop.config;
  LossScaler& scaler = loop.part<LossScaler>();
  scaler.scale = at::full({1}, kFirstScale, at::TensorOptions(config.device).dtype(at::kFloat));
  scaler.overflowed = at::zeros_like(scaler.scale);
  scaler.unscale = [&] {
    scaler.overflowed.zero_();
    at::_amp_foreach_non_finite_check_and_unscale_(gradients_of(loop.parameters).map(values_of).values(),
                                                   scaler.overflowed, scaler.scale.reciprocal());
    if (config.group != nullptr) config.group->all_reduce(scaler.overflowed);  // a rank may hold only a slice
  };
  scaler.unscale_and_clip = [&](const std::function<void()>& clip) {
    scaler.unscale();
    clip();
  };

  // On the device, so that a recorded graph sees it change.
  const at::Tensor factor = at::ones({}, scaler.scale.options());
  loop.between_steps.then([&, factor] {
    factor.copy_(scaler.scale[0]);
    if (!config.timed && loop.index == config.planted_overflow) factor.fill_(std::numeric_limits<double>::infinity());
  });
  loop.backward.wrap(
      [factor](const auto& backward, const at::Tensor& loss) { backward(loss * factor.to(loss.device())); });
  loop.clip.wrap([&](const auto& clip) { scaler.unscale_and_clip(clip); });
  loop.update.wrap([&, since_overflow = scaler.scale.new_zeros({1}, at::kInt)](const auto& update) mutable {
    scaler.overflowed.item<bool>() ? scaler.skip() : update();
    at::_amp_update_scale_(scaler.scale, since_overflow, scaler.overflowed, /*scale_growth_factor=*/2,
                           /*scale_backoff_factor=*/0.5, kGrowthInterval);
  });
}

SkipReason needs_of_amp(const TrainingConfig& config) {
  if (config.storage != Precision::Float32) return "its weights are not in float32";
  return std::nullopt;
}

const bool kHasAmp = add_mode({.name = "amp-bf16",
                               .replaces = {kFormatOfThePasses},
                               .features = {Feature::Autocast},
                               .needs = needs_of_amp,
                               .declare = [](TrainingConfig& config) { config.arithmetic = Precision::BFloat16; },
                               .install = install_autocast}) &&
                     add_mode({.name = "amp-fp16",
                               .replaces = {kFormatOfThePasses},
                               .features = {Feature::Autocast, Feature::ScalesLoss},
                               .needs = needs_of_amp,
                               .declare =
                                   [](TrainingConfig& config) {
                                     config.arithmetic = Precision::Float16;
                                     config.planted_overflow = LossScaler::kPlantedOverflow;
                                   },
                               .install =
                                   [](Loop& loop) {
                                     install_autocast(loop);
                                     install_scaler(loop);
                                   }});

}  // namespace
}  // namespace lockstep
