#include "harness/torch/recorder/replayed_draws.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <regex>

#include "harness/core/trace/key.hpp"
#include "harness/torch/train/interceptor.hpp"

namespace lockstep {
namespace {

constexpr const char* kDropout = "dropout";

at::Tensor kept_on_host(const at::Tensor& tensor) {
  const at::ScalarType dtype =
      tensor.is_floating_point() ? at::promote_types(tensor.scalar_type(), at::kFloat) : at::kLong;
  return tensor.detach().to(at::kCPU, dtype, /*non_blocking=*/false, /*copy=*/true).contiguous();
}

/// The operator, with the numbers that say what it draws.
std::string distribution_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  static const std::regex kForm("^aten::|_like$|_$");
  std::string name = std::regex_replace(schema.name(), kForm, "");
  for (std::size_t place = 0; place < arguments.size(); ++place) {
    const std::string& argument = schema.arguments()[place].name();
    const bool bounds =
        argument == "low" || argument == "high" || argument == "from" || argument == "to" || argument == "n";
    if (arguments[place].isDouble() || (bounds && arguments[place].isInt()))
      name += fmt::format(",{:.6g}", arguments[place].toScalar().toDouble());
  }
  return name;
}

/// The tensor that gives the distribution, if one does.
at::Tensor condition_of(const c10::FunctionSchema& schema, c10::ArrayRef<c10::IValue> arguments) {
  if (schema.name().ends_with("_like") || schema.overload_name() == "p") return {};
  const bool categories = schema.name() == "aten::multinomial";
  for (const c10::IValue& argument : arguments.slice(schema.is_mutable() ? 1 : 0)) {
    if (!argument.isTensor() || !argument.toTensor().defined()) continue;
    const at::Tensor values = kept_on_host(argument.toTensor());
    return categories ? at::atleast_2d(values / values.sum(-1, /*keepdim=*/true)) : at::atleast_1d(values);
  }
  return {};
}

bool could_be_a_mask(const std::string& kind) {
  static const std::regex kMasks("(dropout|bernoulli|rand|uniform)(,.*)?");
  return std::regex_match(kind, kMasks);
}

std::vector<at::Tensor> states_of_generators(at::Device device) {
  std::vector<at::Tensor> states{at::globalContext().defaultGenerator(at::kCPU).get_state()};
  if (!device.is_cpu()) states.push_back(at::globalContext().defaultGenerator(device).get_state());
  return states;
}

bool have_moved(const std::vector<at::Tensor>& states, at::Device device) {
  const Unintercepted unseen;
  return !std::ranges::equal(states, states_of_generators(device), &at::Tensor::equal);
}

}  // namespace

ReplayedDraws::ReplayedDraws(at::Device device, const std::optional<Tensors>& leader)
    : device_(device), follows_(leader.has_value()), generator_states_(states_of_generators(device)) {
  for (std::size_t number = 0; leader; ++number) {
    const auto part = [&](const char* name) { return leader->find(fmt::format("{}/{}", number, name)); };
    if (part("values") == nullptr) break;
    const at::Tensor& letters = *part("kind");
    const std::string name(letters.data_ptr<std::int64_t>(), letters.data_ptr<std::int64_t>() + letters.numel());
    Kind& kind = kinds_[name];
    kind.values.push_back(*part("values"));
    kind.probabilities.push_back(part("probability")->item<double>());
    if (part("condition") != nullptr) kind.conditions.push_back(part("condition")->clone());
    kind.counterparts.add(part("condition") != nullptr ? *part("condition") : *part("values"));
    masks_ = masks_ || could_be_a_mask(name);
  }
}

at::Tensor ReplayedDraws::exchange(const std::string& name, const at::Tensor& values, const at::Tensor& condition,
                                   double probability) {
  Kind& kind = kinds_[name];
  if (!follows_) {
    std::size_t number = 0;
    for (const auto& item : kinds_) number += item.second.values.size();
    kind.values.push_back(values);
    if (condition.defined()) kind.conditions.push_back(condition);
    Tensors parts{{"kind", at::tensor(std::vector<std::int64_t>(name.begin(), name.end()))},
                  {"values", values},
                  {"probability", at::scalar_tensor(probability, at::kDouble)}};
    if (condition.defined()) parts.set("condition", condition);
    kept_.merge(parts, fmt::format("{}/", number));
    masks_ = masks_ || could_be_a_mask(name);
    return {};
  }

  const auto match = kind.counterparts.find(condition.defined() ? condition : values, condition.defined());
  const auto pieces_of = [&](const std::vector<at::Tensor>& all) {
    std::vector<at::Tensor> chosen;
    for (const Counterparts::Piece& piece : match->pieces) chosen.push_back(all[piece.index]);
    return chosen;
  };
  at::Tensor given = match ? match->join(pieces_of(kind.values), values.sizes()) : at::Tensor();
  if (!given.defined()) {
    (name == kDropout && !masks_ ? lacks_masks_ : own_noise_) = true;
    return {};
  }
  if (name == kDropout) {
    for (const Counterparts::Piece& piece : match->pieces)
      other_probability_ = other_probability_ || std::abs(kind.probabilities[piece.index] - probability) > 1e-6;
  } else if (condition.defined()) {
    match->spread(condition, pieces_of(kind.conditions));
  } else {
    // Two draws that look alike cannot be told apart once the sides split them differently.
    const bool again = ++kind.asked[values.sizes().slice(1).vec()] > 1;
    own_noise_ = own_noise_ || (again && match->pieces.size() > 1);
  }
  return given;
}

void ReplayedDraws::draw(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  const auto mask = [&](const at::Tensor& x, at::IntArrayRef shape, double probability) {
    const Unintercepted unseen;
    const at::Tensor blank = shape == x.sizes() ? at::empty_like(x.detach()) : x.detach().new_empty(shape);
    at::Tensor kept = blank.bernoulli_(1 - probability);
    if (const at::Tensor given = exchange(kDropout, kept_on_host(kept), kept_on_host(x), probability); given.defined())
      kept.copy_(given);
    return kept.div_(probability < 1 ? 1 - probability : 1);
  };
  if (call_with_masks(op, stack, mask)) return;

  // The gradients of these follow from what they drew.
  static const std::regex kDifferentiable("rrelu|alpha_dropout|gamma|dirichlet");
  const c10::FunctionSchema& schema = op.schema();
  if (!only_draws(op) || std::regex_search(schema.name(), kDifferentiable)) {
    op.callBoxed(stack);
    own_noise_ = own_noise_ || have_moved(generator_states_, device_);
    return;
  }
  const std::vector<c10::IValue> arguments = torch::jit::last(stack, schema.arguments().size()).vec();
  op.callBoxed(stack);
  const Unintercepted unseen;
  const at::Tensor result = stack.back().toTensor().variable_data();
  if (result.numel() == 0) return;
  const at::Tensor condition = condition_of(schema, arguments);
  const at::Tensor values = schema.name() == "aten::multinomial" ? at::atleast_2d(result) : at::atleast_1d(result);
  const std::string name = distribution_of(schema, arguments) + (condition.defined() ? ",given" : "");
  if (const at::Tensor given = exchange(name, kept_on_host(values), condition); given.defined()) values.copy_(given);
}

void ReplayedDraws::call(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
  own_noise_ = has_own_noise();  // another thread may have drawn
  draw(op, stack);
  const Unintercepted unseen;
  generator_states_ = states_of_generators(device_);
}

bool ReplayedDraws::has_own_noise() const { return own_noise_ || have_moved(generator_states_, device_); }

Tensors ReplayedDraws::record() const {
  Tensors record;
  if (masks_ || lacks_masks_) record.set("draw/dropout", at::full({1}, -1, at::kLong));
  if (other_probability_) record.set(kOtherDraw, at::ones({}, at::kLong));
  // A follower takes the leader's samples, so what they were sampled from must be compared instead.
  for (const auto& [name, kind] : kinds_) {
    if (name == kDropout || kind.conditions.empty()) continue;
    std::vector<at::Tensor> flat;
    for (const at::Tensor& condition : kind.conditions) flat.push_back(condition.flatten());
    record.set("output/distribution_of_" + name.substr(0, name.find(',')), at::cat(flat));
  }
  return record;
}

}  // namespace lockstep
