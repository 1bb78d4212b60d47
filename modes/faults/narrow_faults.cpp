// Faults that exist only in 16 bits. Float64 takes the right path, and no operator is wrong on its own.

#include <torch/autograd.h>

#include "harness/torch/train/interceptor.hpp"
#include "modes/faults/needs.hpp"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// Over the last axis, with the running sum in bfloat16. It has the gradient of an exact sum.
at::Tensor running_sum(const at::Tensor& terms) {
  const at::Tensor rows = terms.detach().to(at::kCPU, at::kFloat).reshape({-1, terms.size(-1)});
  const at::Tensor sums = at::zeros({rows.size(0)}, at::kBFloat16);
  const auto term = rows.accessor<float, 2>();
  auto sum = sums.accessor<at::BFloat16, 1>();
  for (std::int64_t row = 0; row < rows.size(0); ++row) {
    for (std::int64_t i = 0; i < rows.size(1); ++i) sum[row] += term[row][i];
  }
  const at::Tensor exact = terms.sum(-1, /*keepdim=*/false, at::kFloat);
  return sums.to(exact.options()).view_as(exact) + (exact - exact.detach());
}

/// A row for each channel of a batch of images.
at::Tensor by_channel(const at::Tensor& images) { return images.transpose(0, 1).flatten(1); }

using Arguments = std::vector<c10::IValue>;
using Call = std::function<at::Tensor(const Arguments&)>;

/// Puts `instead` in the place of an operator, outside float64. It gets the operator itself too.
std::function<void(Loop&)> replacing(const char* name, at::Tensor (*instead)(const Call&, Arguments)) {
  return [=](Loop& loop) {
    if (loop.config.storage == Precision::Float64) return;
    loop.compute.wrap([=](const auto& compute, const std::function<void()>& work) {
      const Interceptor replace([=](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
        if (op.schema().name() != name) return op.callBoxed(stack);
        const Call right = [&](Arguments arguments) {
          op.callBoxed(arguments);
          return arguments.front().toTensor();
        };
        torch::jit::push(stack, instead(right, torch::jit::pop(stack, op.schema().arguments().size())));
      });
      compute(work);
    });
  };
}

/// Takes the bias's gradient from a convolution that has none for it.
struct SumsBias : torch::autograd::Function<SumsBias> {
  static at::Tensor forward(AutogradContext* /*node*/, const at::Tensor& y, const at::Tensor& /*bias*/) {
    return y.clone();
  }
  static variable_list backward(AutogradContext* /*node*/, const variable_list& incoming) {
    return {incoming[0], running_sum(by_channel(incoming[0]))};
  }
};

/// conv2d(input, weight, bias, ...)
at::Tensor convolve(const Call& right, Arguments arguments) {
  if (!arguments[2].isTensor() || !arguments[2].toTensor().defined()) return right(arguments);
  const at::Tensor bias = arguments[2].toTensor();
  arguments[2] = bias.detach();
  return SumsBias::apply(right(arguments), bias);
}

/// batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)
at::Tensor normalise(const Call& right, Arguments arguments) {  // NOLINT(performance-unnecessary-value-param)
  at::Tensor y = right(arguments);
  const at::Tensor x = arguments[0].toTensor();
  if (!arguments[5].toBool() || x.dim() != 4) return y;
  const auto along = [](const at::Tensor& each) { return each.view({-1, 1, 1}); };
  // One image's squares at a time, as a kernel with a thread for each would.
  const at::Tensor centred = x - x.mean({0, 2, 3}, /*keepdim=*/true, at::kFloat);
  const at::Tensor variance = running_sum(centred.square().flatten(2)).mean(0) / (x.size(2) * x.size(3));
  y = centred * along((variance + arguments[7].toDouble()).rsqrt() * arguments[1].toTensor());
  return (y + along(arguments[2].toTensor())).to(x.scalar_type());
}

/// softmax(input, dim, dtype)
at::Tensor exponentiate(const Call& /*right*/, Arguments arguments) {  // NOLINT(performance-unnecessary-value-param)
  const at::Tensor x = arguments[0].toTensor().movedim(arguments[1].toInt(), -1);
  const at::Tensor terms = (x - x.detach().amax(-1, /*keepdim=*/true)).exp();
  return (terms / running_sum(terms).unsqueeze(-1)).to(x.scalar_type()).movedim(-1, arguments[1].toInt());
}

struct TurnsTail : torch::autograd::Function<TurnsTail> {
  static at::Tensor forward(AutogradContext* node, const at::Tensor& x) {
    node->save_for_backward({x});
    return x.view_as(x);
  }
  static variable_list backward(AutogradContext* node, const variable_list& incoming) {
    return {at::where(node->get_saved_variables()[0] < -1, -incoming[0], incoming[0])};
  }
};

at::Tensor activate(const Call& right, Arguments arguments) {
  arguments[0] = TurnsTail::apply(arguments[0].toTensor());
  return right(arguments);
}

void round_second_moments(Loop& loop) {
  if (loop.config.storage == Precision::Float64) return;
  loop.update.then([&loop] {
    for (const auto& [key, slot] : loop.optimizer->state()) {
      if (key.ends_with("/exp_avg_sq")) slot.copy_(slot.to(at::kBFloat16));
    }
  });
}

Needs in_bfloat16(Needs more) {
  const auto plain_passes = [](const TrainingConfig& config) {
    return !config.has(Feature::StacksMembers) && !config.has(Feature::CapturesGraph) &&
           !config.scenario.has.inner_backward;
  };
  return needs::both(needs::both(needs::mode("amp-bf16"), std::move(more)),
                     needs::that(plain_passes, "passes that take a custom operator"));
}

const bool kHasNarrowFaults = add_faults({
    {.name = "bias-gradient-summed-in-bf16",
     .summary = "a convolution adds up its bias's gradient in bfloat16 (pytorch/pytorch#68048)",
     .shown_on = "vgg16/amp-bf16",
     .causes = {Cause::GradientDiffers, Cause::GradientScale},
     .needs = in_bfloat16(needs::that(
         [](const TrainingConfig& config) { return config.scenario.has.images && !config.scenario.has.batch_norm; },
         "convolutions whose bias no batch norm takes out")),
     .inject = replacing("aten::conv2d", convolve),
     .shows_wherever_it_fits = false},
    {.name = "variance-summed-in-bf16",
     .summary = "a norm adds up its squares in bfloat16 (after pytorch/executorch#16727)",
     .shown_on = "resnet50/amp-bf16",
     .causes = {Cause::ForwardDiffers, Cause::BatchStatistics},
     .needs = in_bfloat16(needs::batch_norm()),
     .inject = replacing("aten::batch_norm", normalise),
     .shows_wherever_it_fits = false},
    {.name = "softmax-summed-in-bf16",
     .summary = "a softmax adds up its denominator in bfloat16 (pytorch/executorch#20090)",
     .shown_on = "canary-long-softmax/amp-bf16",
     .causes = {Cause::ForwardDiffers},
     .needs = in_bfloat16(needs::any_mode()),
     .inject = replacing("aten::softmax", exponentiate),
     .shows_wherever_it_fits = false},
    {.name = "gelu-tail-wrong-in-bf16",
     .summary =
         "in bfloat16, GELU's gradient has the wrong sign in its negative tail (after tenstorrent/tt-metal#38643)",
     .shown_on = "transformer/amp-bf16",
     .causes = {Cause::GradientDiffers},
     .needs = in_bfloat16(needs::trait(&Traits::attention, "a GELU")),
     .inject = replacing("aten::gelu", activate),
     .shows_wherever_it_fits = false},
    {.name = "second-moment-in-bf16",
     .summary = "Adam's second moment is rounded to the format of the passes (after Nerogar/OneTrainer#1005)",
     .shown_on = "transformer/amp-bf16",
     .causes = {Cause::UpdateDiffers},
     .needs = needs::both(needs::mode("amp-bf16"), needs::that(
                                                       [](const TrainingConfig& config) {
                                                         return std::holds_alternative<Adam>(
                                                             config.scenario.recipe.optimizer);
                                                       },
                                                       "Adam")),
     .inject = round_second_moments},
});

}  // namespace
}  // namespace lockstep
