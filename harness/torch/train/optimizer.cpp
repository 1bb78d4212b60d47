#include "harness/torch/train/optimizer.hpp"

#include <torch/optim.h>

#include <sstream>

#include "harness/torch/train/errors.hpp"
#include "harness/torch/train/model.hpp"
#include "harness/torch/train/optimizer_state.hpp"

namespace lockstep {
namespace {

namespace optim = torch::optim;

/// The recipe's own Sgd or Adam.
template <class Algorithm, class Options>
class Plain final : public Optimizer {
 public:
  Plain(const Recipe& recipe, const Tensors& parameters, Options options)
      : Optimizer(recipe, parameters), algorithm_(std::vector<optim::OptimizerParamGroup>(), options) {
    for (const ParameterGroup& group : groups()) {
      algorithm_.add_param_group(
          {group.parameters.values(), std::make_unique<Options>(options.weight_decay(group.weight_decay))});
      parameters_.merge(group.parameters);
    }
  }

  void step() override {
    for (optim::OptimizerParamGroup& group : algorithm_.param_groups()) group.options().set_lr(rate());
    algorithm_.step();
  }

  [[nodiscard]] Tensors state() const override { return optimizer_state_of(algorithm_, parameters_); }
  void load(const Tensors& slots) override { load_optimizer_state(algorithm_, parameters_, slots); }

 private:
  mutable Algorithm algorithm_;
  Tensors parameters_;
};

template <class Algorithm, class Options>
std::unique_ptr<Optimizer> plain_adam(const Recipe& recipe, const Tensors& parameters) {
  const auto& adam = std::get<Adam>(recipe.optimizer);
  return std::make_unique<Plain<Algorithm, Options>>(recipe, parameters,
                                                     Options(adam.lr).betas({adam.beta1, adam.beta2}).eps(adam.eps));
}

/// What the recipe's factory makes.
class FromFactory final : public Optimizer {
 public:
  FromFactory(const Recipe& recipe, const Tensors& parameters, Tensors whole)
      : Optimizer({.optimizer = Sgd{.lr = 1}}, parameters),
        factory_(blamed(recipe.make_optimizer, "the recipe's make_optimizer")),
        parameters_(parameters),
        whole_(std::move(whole)) {
    make();
    if (!is_opaque()) note_rates();
  }

  [[nodiscard]] at::Tensor rates() const override {
    return is_opaque() ? Optimizer::rates() : at::tensor(first_rates_) * rate();
  }

  void step() override {
    // An optimizer of the user's own need not have a rate, as long as no schedule changes it.
    if (first_rates_.empty() && rate() != 1) note_rates();
    for (std::size_t group = 0; group < first_rates_.size(); ++group)
      algorithm_->param_groups()[group].options().set_lr(first_rates_[group] * rate());
    algorithm_->step(is_opaque() ? closure : nullptr);
  }

  [[nodiscard]] Tensors state() const override { return optimizer_state_of(*algorithm_, parameters_); }
  void load(const Tensors& slots) override { load_optimizer_state(*algorithm_, parameters_, slots); }
  void forget(const std::vector<std::string>& names) override { is_opaque() ? make() : Optimizer::forget(names); }

  [[nodiscard]] bool is_opaque() const override { return !is_stock(*algorithm_); }

  [[nodiscard]] Tensors save() const override {
    if (!is_opaque()) return state();
    // L-BFGS cannot serialise its scratch space, which it makes anew if there is none.
    for (const auto& item : algorithm_->state()) {
      if (auto* state = dynamic_cast<optim::LBFGSParamState*>(item.second.get())) state->al(std::nullopt);
    }
    const auto bytes_of = [](const std::function<void(torch::serialize::OutputArchive&)>& fill) {
      torch::serialize::OutputArchive archive;
      fill(archive);
      std::ostringstream stream;
      archive.save_to(stream);
      return std::move(stream).str();
    };
    std::string bytes = bytes_of([&](auto& archive) { algorithm_->save(archive); });
    if (bytes.size() == bytes_of([](auto&) {}).size()) return {};
    return {{"all/archive", at::from_blob(bytes.data(), {std::ssize(bytes)}, at::kByte).clone()}};
  }

  void restore(const Tensors& saved) override {
    if (!is_opaque()) return load(saved);
    make();
    const at::Tensor* bytes = saved.find("all/archive");
    if (bytes == nullptr) return;
    torch::serialize::InputArchive archive;
    archive.load_from(static_cast<const char*>(bytes->data_ptr()), bytes->numel());
    algorithm_->load(archive);
  }

 private:
  void note_rates() {
    for (const optim::OptimizerParamGroup& group : algorithm_->param_groups())
      first_rates_.push_back(group.options().get_lr());
  }

  /// A factory may group the parameters by their shapes, so it sees them all, each in the model's shape.
  void make() {
    Tensors shown = whole_;
    shown.merge(parameters_);
    const Tensors held = parameters_.map([](const at::Tensor& parameter) { return parameter.detach(); });
    for (const auto& [name, parameter] : parameters_) {
      const at::Tensor* whole = whole_.find(name);
      if (whole != nullptr && whole->sizes() != parameter.sizes()) parameter.set_data(whole->detach());
    }
    algorithm_ = factory_(shown);
    for (const auto& [name, parameter] : parameters_) parameter.set_data(held[name]);
    if (!algorithm_) throw std::runtime_error("the recipe's make_optimizer returned a null pointer");
    load({});
    whole_ = {};  // an opaque one, which alone is made again, holds whole tensors that may have grown by then
  }

  MakeOptimizer factory_;
  Tensors parameters_;
  Tensors whole_;
  std::shared_ptr<optim::Optimizer> algorithm_;
  std::vector<double> first_rates_;
};

}  // namespace

Optimizer::Optimizer(const Recipe& recipe, const Tensors& parameters)
    : base_rate_(std::visit([](const auto& settings) { return settings.lr; }, recipe.optimizer)), rate_(base_rate_) {
  groups_.push_back(
      {.weight_decay = std::visit([](const auto& settings) { return settings.weight_decay; }, recipe.optimizer)});
  if (recipe.exempt_from_decay) groups_.push_back({.weight_decay = 0});
  for (const auto& [name, parameter] : parameters) {
    groups_[recipe.exempt_from_decay && recipe.exempt_from_decay(name) ? 1 : 0].parameters.set(name, parameter);
  }
}

at::Tensor Optimizer::rates() const { return at::full({std::ssize(groups_)}, rate_, at::kDouble); }

void Optimizer::forget(const std::vector<std::string>& names) { load(without(state(), names)); }

std::unique_ptr<Optimizer> plain_optimizer(const Recipe& recipe, const Tensors& parameters, const Tensors& whole) {
  if (recipe.make_optimizer) return std::make_unique<FromFactory>(recipe, parameters, whole);
  if (const auto* sgd = std::get_if<Sgd>(&recipe.optimizer)) {
    return std::make_unique<Plain<optim::SGD, optim::SGDOptions>>(recipe, parameters,
                                                                  optim::SGDOptions(sgd->lr).momentum(sgd->momentum));
  }
  return std::get<Adam>(recipe.optimizer).decoupled ? plain_adam<optim::AdamW, optim::AdamWOptions>(recipe, parameters)
                                                    : plain_adam<optim::Adam, optim::AdamOptions>(recipe, parameters);
}

bool has_factory(const Recipe& recipe) {
  if (recipe.turns.empty()) return recipe.make_optimizer != nullptr;
  return std::ranges::any_of(recipe.turns, [](const Turn& turn) { return turn.make_optimizer != nullptr; });
}

}  // namespace lockstep
