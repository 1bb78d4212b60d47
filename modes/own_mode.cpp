// Makes a user's Mode into changes to the stages of the loop.

#include <lockstep/mode.hpp>

#include "harness/torch/train/errors.hpp"
#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

class OwnOptimizer final : public Optimizer {
 public:
  OwnOptimizer(const Recipe& recipe, const Tensors& parameters, std::function<void(Update&)> update)
      : Optimizer(recipe, parameters), recipe_(recipe), parameters_(parameters), update_(std::move(update)) {}

  void step() override {
    for (const ParameterGroup& group : groups()) {
      Update update{.slots = slots_, .lr = rate(), .weight_decay = group.weight_decay, .recipe = recipe_};
      for (const auto& item : gradients_of(group.parameters))
        update.parameters.set(item.first, group.parameters[item.first]);
      if (!update.parameters.empty()) update_(update);
    }
  }

  [[nodiscard]] Tensors state() const override { return slots_; }

  void load(const Tensors& slots) override {
    slots_ = {};
    for (const auto& [key, slot] : copy_of(slots))
      slots_.set(key, key.ends_with("/step") ? slot : slot.to(parameters_.begin()->second.device()));
  }

 private:
  Recipe recipe_;
  Tensors parameters_;
  std::function<void(Update&)> update_;
  Tensors slots_;
};

void install_gradients(Loop& loop, const decltype(Mode<>::gradients)& gradients) {
  loop.differentiate.wrap([&loop, gradients](const auto& differentiate, const MicroBatch& whole) {
    std::vector<Pass> parts;
    std::int64_t rows = 0;
    const RunPasses passes = [&](const Batch& samples) {
      MicroBatch micro_batch = whole;
      micro_batch.batch = samples;
      rows += rows_of(samples);
      micro_batch.last = whole.last && rows >= rows_of(whole.batch);
      parts.push_back(differentiate(micro_batch));
    };
    gradients(whole.batch, passes, loop.config.has(Feature::StacksMembers) ? loop.parameters : whole.model->parameters);
    if (parts.empty()) throw std::runtime_error("the mode's gradients never called `passes`");
    return join(parts);
  });
}

}  // namespace

void detail::add_own_mode(const std::string& name, const Mode<>& mode) {
  StagedMode staged{.name = name,
                    .reach = mode.gradients ? Reach::Shard : Reach::Part,
                    .scenarios = mode.scenarios,
                    .users_own = true};
  if (!mode.loss && !mode.gradients && !mode.update)
    registry().mistake = "the mode '" + name + "' changes nothing; set its .loss, .gradients or .update";
  if (mode.loss) staged.replaces.emplace_back("the forward pass");
  if (mode.loss) staged.features.insert(Feature::ReplacesForward);
  if (mode.gradients) staged.features.insert(Feature::ReadsGradients);
  if (mode.update) staged.replaces.emplace_back("the update");
  staged.declare = [arithmetic = precision_of(mode.arithmetic), wide = mode.has_float64](TrainingConfig& config) {
    config.has_float64 = config.has_float64 && wide;
    if (config.storage == Precision::Float32) config.arithmetic = std::max(config.arithmetic, arithmetic);
  };
  staged.needs = [wide = mode.has_float64,
                  updates = mode.update != nullptr](const TrainingConfig& config) -> SkipReason {
    if (!wide && config.storage == Precision::Float64) return "the mode has no float64";
    return updates ? needs_known_update(config) : std::nullopt;
  };
  staged.install = [mode, where = "the mode " + name](Loop& loop) {
    if (mode.loss) loop.overrides.loss = blamed(mode.loss, where);
    if (mode.gradients) install_gradients(loop, blamed(mode.gradients, where));
    if (!mode.update) return;
    loop.new_optimizer = [update = blamed(mode.update, where)](const Recipe& recipe, const Tensors& parameters,
                                                               const Tensors&) {
      return std::make_unique<OwnOptimizer>(recipe, parameters, update);
    };
  };
  add_mode(staged);
}

}  // namespace lockstep
