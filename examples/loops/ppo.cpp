// ppo [plain|fast|broken]: `fast` asks the policy about all its cart poles at once, and fuses a bias with its tanh.
// `broken` forgets to square in that backward pass.
#include <torch/torch.h>

#include <array>
#include <cmath>
#include <iostream>
#include <lockstep/recorder.hpp>
#include <random>

namespace {

constexpr int kPoles = 8;
constexpr int kHorizon = 32;

struct CartPole {
  std::mt19937 random;
  std::array<float, 4> state{};

  void reset() {
    for (float& value : state) value = std::uniform_real_distribution<float>(-0.05F, 0.05F)(random);
  }

  /// Whether the pole has fallen.
  bool push(std::int64_t action) {
    auto& [place, speed, angle, spin] = state;
    const float force = ((action == 1 ? 10.0F : -10.0F) + (0.05F * spin * spin * std::sin(angle))) / 1.1F;
    const float turning = ((9.8F * std::sin(angle)) - (std::cos(angle) * force)) /
                          (0.667F - (0.045F * std::cos(angle) * std::cos(angle)));
    state = {place + (0.02F * speed), speed + (0.02F * (force - (0.045F * turning * std::cos(angle)))),
             angle + (0.02F * spin), spin + (0.02F * turning)};
    const bool fallen = std::abs(state[0]) > 2.4F || std::abs(state[2]) > 0.21F;
    if (fallen) reset();
    return fallen;
  }
};

struct BiasTanh : torch::autograd::Function<BiasTanh> {
  static torch::Tensor forward(torch::autograd::AutogradContext* node, const torch::Tensor& x,
                               const torch::Tensor& bias, int power) {
    torch::Tensor y = (x + bias).tanh_();
    node->save_for_backward({y});
    node->saved_data["power"] = power;
    return y;
  }
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext* node,
                                               torch::autograd::tensor_list incoming) {
    const torch::Tensor gradient =
        incoming[0] * (1 - node->get_saved_variables()[0].pow(node->saved_data["power"].toInt()));
    return {gradient, gradient.sum(0), {}};
  }
};

struct Agent : torch::nn::Module {
  explicit Agent(std::string name) : variant(std::move(name)) {}

  /// The logarithms of the actions' probabilities, and the value.
  std::pair<torch::Tensor, torch::Tensor> forward(const torch::Tensor& states) {
    torch::Tensor x = input(states).tanh();
    x = variant == "plain" ? hidden(x).tanh()
                           : BiasTanh::apply(x.mm(hidden->weight.t()), hidden->bias, variant == "broken" ? 1 : 2);
    return {actor(x).log_softmax(1), critic(x).squeeze(1)};
  }

  std::string variant;
  torch::nn::Linear input = register_module("input", torch::nn::Linear(4, 64));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(64, 64));
  torch::nn::Linear actor = register_module("actor", torch::nn::Linear(64, 2));
  torch::nn::Linear critic = register_module("critic", torch::nn::Linear(64, 1));
};

struct Rollout {
  torch::Tensor states = torch::zeros({kHorizon, kPoles, 4});
  torch::Tensor actions = torch::zeros({kHorizon, kPoles, 1}, torch::kLong);
  torch::Tensor log_probabilities = torch::zeros({kHorizon, kPoles, 1});
  torch::Tensor values = torch::zeros({kHorizon, kPoles});
  torch::Tensor advantages = torch::zeros({kHorizon, kPoles});
};

Rollout roll_out(Agent& agent, std::vector<CartPole>& poles) {
  const torch::NoGradGuard no_grad;
  Rollout rollout;
  const torch::Tensor standing = torch::ones({kHorizon, kPoles});
  const int at_once = agent.variant == "plain" ? 1 : kPoles;
  for (int time = 0; time < kHorizon; ++time) {
    for (int pole = 0; pole < kPoles; ++pole)
      rollout.states[time][pole] = torch::from_blob(poles[pole].state.data(), {4});
    for (int first = 0; first < kPoles; first += at_once) {
      const auto part = [&](const torch::Tensor& all) { return all[time].narrow(0, first, at_once); };
      const auto [logits, values] = agent.forward(part(rollout.states));
      part(rollout.actions).copy_(logits.exp().multinomial(1));
      part(rollout.log_probabilities).copy_(logits.gather(1, part(rollout.actions)));
      part(rollout.values).copy_(values);
    }
    for (int pole = 0; pole < kPoles; ++pole) {
      if (poles[pole].push(rollout.actions[time][pole].item<std::int64_t>())) standing[time][pole] = 0;
    }
  }
  for (int time = kHorizon - 2; time >= 0; --time) {
    const torch::Tensor later = rollout.values[time + 1] + 0.95 * rollout.advantages[time + 1];
    rollout.advantages[time] = 1 + 0.99 * standing[time] * later - rollout.values[time];
  }
  return rollout;
}

}  // namespace

int main(int argc, char** argv) {
  torch::manual_seed(0);
  Agent agent(argc > 1 ? argv[1] : "plain");
  torch::optim::Adam optimizer(agent.parameters(), 1e-3);
  lockstep::Recorder recorder(agent, optimizer);
  std::vector<CartPole> poles;
  for (unsigned seed = 0; seed < kPoles; ++seed) poles.emplace_back(std::mt19937(seed)).reset();

  for (int round = 0; round < 50; ++round) {
    const Rollout rollout = roll_out(agent, poles);
    for (const torch::Tensor& rows : torch::randperm(std::int64_t{kHorizon} * kPoles).chunk(2)) {
      const auto of = [&](const torch::Tensor& all) { return all.flatten(0, 1).index_select(0, rows); };
      const auto [logits, values] = agent.forward(of(rollout.states));
      const torch::Tensor ratio =
          (logits.gather(1, of(rollout.actions)) - of(rollout.log_probabilities)).exp().squeeze(1);
      const torch::Tensor advantages =
          (of(rollout.advantages) - of(rollout.advantages).mean()) / of(rollout.advantages).std();
      const torch::Tensor loss = -torch::min(ratio * advantages, ratio.clamp(0.8, 1.2) * advantages).mean() +
                                 0.5 * torch::mse_loss(values, of(rollout.values + rollout.advantages)) +
                                 0.01 * (logits.exp() * logits).sum(1).mean();
      optimizer.zero_grad();
      loss.backward();
      torch::nn::utils::clip_grad_norm_(agent.parameters(), 0.5);
      recorder.step(optimizer);
    }
    if (round % 10 == 0) std::cout << round << ": " << rollout.values.mean().item<float>() << "\n";
  }
}
