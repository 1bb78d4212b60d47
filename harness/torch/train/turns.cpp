// Several optimizers that take turns.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "harness/torch/train/optimizer.hpp"

namespace lockstep {
namespace {

Tensors trained_in(const Turn& turn, const Tensors& parameters, bool numbered) {
  Tensors own;
  for (const auto& [name, parameter] : parameters) {
    const std::string_view plain = std::string_view(name).substr(numbered ? name.find('.') + 1 : 0);
    if (std::ranges::any_of(turn.trains, [&](const std::string& start) { return plain.starts_with(start); }))
      own.set(name, parameter);
  }
  return own;
}

class TakingTurns final : public Optimizer {
 public:
  TakingTurns(const Recipe& recipe, const Tensors& parameters, const Tensors& whole, bool numbered,
              const NewOptimizer& make)
      : Optimizer(recipe, parameters), parameters_(parameters) {
    Tensors taken;
    for (const Turn& turn : recipe.turns) {
      const Tensors all = trained_in(turn, whole.empty() ? parameters : whole, numbered);
      if (all.empty())
        throw std::runtime_error(fmt::format("no parameter's name begins with '{}'", fmt::join(turn.trains, "' or '")));
      Recipe own = recipe;
      own.optimizer = turn.optimizer;
      own.make_optimizer = turn.make_optimizer;
      own.turns.clear();
      const Tensors held = trained_in(turn, parameters, numbered);
      const bool shares = std::ranges::any_of(all, [&](const auto& item) { return taken.find(item.first) != nullptr; });
      turns_.push_back({.parameters = held,
                        .optimizer = make(own, held, trained_in(turn, whole, numbered)),
                        .mark = shares || turn.make_optimizer ? fmt::format("turn-{}.", turns_.size()) : ""});
      turns_.back().optimizer->closure = [this] { return closure(); };
      taken.merge(all);
    }
  }

  void schedule(double factor) override {
    for (const Own& turn : turns_) turn.optimizer->schedule(factor);
  }
  [[nodiscard]] at::Tensor rates() const override { return turns_[turn_].optimizer->rates(); }

  void begin_turn(std::size_t turn) override {
    turn_ = turn;
    for (const auto& [name, parameter] : parameters_) {
      if (turns_[turn].parameters.find(name) == nullptr) parameter.mutable_grad().reset();
    }
  }
  void step() override { turns_[turn_].optimizer->step(); }

  [[nodiscard]] Tensors state() const override { return joined(&Optimizer::state); }
  void load(const Tensors& slots) override { deal(slots, &Optimizer::load); }
  void forget(const std::vector<std::string>& names) override {
    for (const Own& turn : turns_) turn.optimizer->forget(names);
  }

  [[nodiscard]] bool is_opaque() const override {
    return std::ranges::any_of(turns_, [](const Own& turn) { return turn.optimizer->is_opaque(); });
  }
  [[nodiscard]] Tensors save() const override { return joined(&Optimizer::save); }
  void restore(const Tensors& saved) override { deal(saved, &Optimizer::restore); }

 private:
  struct Own {
    Tensors parameters;
    std::unique_ptr<Optimizer> optimizer;
    std::string mark;  ///< before the names of its slots, where another turn's could be the same
  };

  [[nodiscard]] Tensors joined(Tensors (Optimizer::*read)() const) const {
    Tensors all;
    for (const Own& turn : turns_) {
      for (const auto& [key, slot] : (*turn.optimizer.*read)())
        all.set(std::string(key).insert(key.rfind('/') + 1, turn.mark), slot);
    }
    return all;
  }

  void deal(const Tensors& all, void (Optimizer::*write)(const Tensors&)) {
    for (const Own& turn : turns_) {
      Tensors own;
      for (const auto& [key, slot] : all) {
        const std::size_t start = key.rfind('/') + 1;
        const bool unmarked = !key.substr(start).starts_with("turn-") && turn.parameters.find(key.substr(0, start - 1));
        if (turn.mark.empty() ? unmarked : key.substr(start).starts_with(turn.mark))
          own.set(std::string(key).erase(start, turn.mark.size()), slot);
      }
      (*turn.optimizer.*write)(own);
    }
  }

  Tensors parameters_;
  std::vector<Own> turns_;
  std::size_t turn_ = 0;
};

}  // namespace

std::unique_ptr<Optimizer> optimizer_of(const Recipe& recipe, const Tensors& parameters, const Tensors& whole,
                                        bool numbered, const NewOptimizer& make) {
  if (recipe.turns.empty()) return make(recipe, parameters, whole);
  return std::make_unique<TakingTurns>(recipe, parameters, whole, numbered, make);
}

}  // namespace lockstep
