#pragma once

#include <cstdint>
#include <functional>
#include <lockstep/noise.hpp>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

namespace torch::optim {
class Optimizer;
}

namespace lockstep {

// NOLINTBEGIN(readability-redundant-member-init): with these, -Wextra lets a user leave a field out

struct Sgd {
  double lr = 0.01;
  double momentum = 0;
  double weight_decay = 0;
};

struct Adam {
  double lr = 1e-3;
  double beta1 = 0.9;
  double beta2 = 0.999;
  double eps = 1e-8;
  double weight_decay = 0;
  bool decoupled = false;  ///< AdamW: the decay shrinks the weights, instead of being added to the gradient
};

/// Makes any optimizer of LibTorch's, or one of your own, for these parameters.
using MakeOptimizer = std::function<std::shared_ptr<torch::optim::Optimizer>(const Tensors& parameters)>;

/// One of several optimizers that take turns, as a GAN's do.
struct Turn {
  std::vector<std::string> trains{};  ///< how the names of its parameters begin, such as "generator."
  std::variant<Sgd, Adam> optimizer{};
  MakeOptimizer make_optimizer{};  ///< optional: in place of `optimizer`
  std::int64_t steps = 1;          ///< in a row, before the next one's turn
};

/// What happens between a gradient and the next step. An ensemble counts as one model.
struct Recipe {
  std::variant<Sgd, Adam> optimizer{};
  /// Optional: the parameters, by name, that form a second group with no weight decay.
  std::function<bool(const std::string& name)> exempt_from_decay{};
  /// The factor on the rate at each step, from step 0.
  std::function<double(std::int64_t step)> schedule = [](std::int64_t) { return 1.0; };
  /// The largest length of the whole gradient.
  std::optional<double> clip_norm{};
  /// Keeps a moving average of the parameters, which starts as a copy after the first update and is what evaluation
  /// uses.
  std::optional<double> ema_decay{};
  /// Optional: in place of `optimizer` and `exempt_from_decay`.
  MakeOptimizer make_optimizer{};
  /// Optional: in place of the one optimizer. Each step belongs to one of them, which Context::turn names.
  std::vector<Turn> turns{};
};

// NOLINTEND(readability-redundant-member-init)

}  // namespace lockstep
