#include "modes/sync_batch_norm.hpp"

#include <torch/autograd.h>

#include "harness/torch/train/interceptor.hpp"
#include "harness/torch/train/registry.hpp"
#include "modes/ddp.hpp"
#include "modes/saved_capsule.hpp"

namespace lockstep {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

/// A view of one value a channel that broadcasts against `x`.
at::Tensor along(const at::Tensor& each, const at::Tensor& x) {
  std::vector<std::int64_t> shape(x.dim(), 1);
  shape[1] = -1;
  return each.view(shape);
}

std::vector<std::int64_t> all_but_channels(const at::Tensor& x) {
  std::vector<std::int64_t> dimensions{0};
  for (std::int64_t dimension = 2; dimension < x.dim(); ++dimension) dimensions.push_back(dimension);
  return dimensions;
}

/// Two values a channel from every rank, with a row a rank, and each rank's count of values.
struct Moments {
  at::Tensor first;
  at::Tensor second;
  at::Tensor counts;

  static Moments gather(const Group& group, const at::Tensor& first, const at::Tensor& second, const at::Tensor& x) {
    const std::int64_t channels = x.size(1);
    const at::Tensor own = at::cat({first, second, at::full({1}, x.numel() / channels, first.options())});
    const at::Tensor all = at::empty({group.size() * own.numel()}, own.options());
    group.all_gather(all, own);
    const std::vector<at::Tensor> columns = all.view({group.size(), -1}).split_with_sizes({channels, channels, 1}, 1);
    return {.first = columns[0], .second = columns[1], .counts = columns[2]};
  }
};

/// The arguments of aten::batch_norm that take no gradient.
struct Layer {
  const Group* group;
  const SyncBatchNorm* mode;
  std::optional<at::Tensor> running_mean;
  std::optional<at::Tensor> running_variance;
  double momentum;
  double eps;
};

/// (x − mean)/deviation. The scale and the shift are left to autograd.
class Normalise : public torch::autograd::Function<Normalise> {
 public:
  static at::Tensor forward(AutogradContext* context, const Layer* layer, const at::Tensor& x) {
    const auto [own_variance, own_mean] = at::var_mean(x, all_but_channels(x), /*unbiased=*/false);
    const Moments moments = Moments::gather(*layer->group, own_mean, own_variance, x);
    const at::Tensor shares = layer->mode->forward_shares(moments.counts);
    const at::Tensor mean = (shares * moments.first).sum(0);
    const at::Tensor variance = (shares * (moments.second + (moments.first - mean).square())).sum(0);
    if (layer->running_mean && layer->running_mean->defined()) {
      const at::Tensor count = moments.counts.sum();
      layer->running_mean->lerp_(mean, layer->momentum);
      layer->running_variance->lerp_(variance * count / (count - 1), layer->momentum);
    }

    const at::Tensor inverse_deviation = along((variance + layer->eps).rsqrt(), x);
    at::Tensor y = (x - along(mean, x)).mul_(inverse_deviation);
    context->save_for_backward({y, inverse_deviation});
    SavedCapsule<Layer>::leave(context, *layer);
    return y;
  }

  static variable_list backward(AutogradContext* context, const variable_list& incoming) {
    const variable_list saved = context->get_saved_variables();
    const Layer& layer = SavedCapsule<Layer>::of(context);
    const at::Tensor& y = saved[0];
    const at::Tensor& dy = incoming[0];
    const std::vector<std::int64_t> dimensions = all_but_channels(y);
    const Moments means = Moments::gather(*layer.group, dy.mean(dimensions), (dy * y).mean(dimensions), y);
    const at::Tensor shares = layer.mode->backward_shares(means.counts);
    const at::Tensor centred = dy - along((shares * means.first).sum(0), y);
    return {{}, centred.addcmul_(y, along((shares * means.second).sum(0), y), -1).mul_(saved[1])};
  }
};

/// batch_norm(input, weight, bias, running_mean, running_var, training, momentum, eps, cudnn_enabled)
void synchronise(const Group& group, const SyncBatchNorm& mode, const c10::OperatorHandle& op,
                 torch::jit::Stack& stack) {
  constexpr std::size_t kArguments = 9;
  if (op.schema().name() != "aten::batch_norm" || !torch::jit::peek(stack, 5, kArguments).toBool()) {
    op.callBoxed(stack);
    return;
  }
  const std::vector<c10::IValue> arguments = torch::jit::pop(stack, kArguments);
  const Layer layer{.group = &group,
                    .mode = &mode,
                    .running_mean = arguments[3].toOptional<at::Tensor>(),
                    .running_variance = arguments[4].toOptional<at::Tensor>(),
                    .momentum = arguments[6].toDouble(),
                    .eps = arguments[7].toDouble()};
  // Under autocast the input has 16 bits, which are too few for the statistics.
  const at::Tensor& x = arguments[0].toTensor();
  at::Tensor y = Normalise::apply(&layer, x.to(at::promote_types(x.scalar_type(), at::kFloat)));
  const auto given = [](const c10::IValue& value) { return value.isTensor() && value.toTensor().defined(); };
  // The result must not be the saved tensor itself, since an activation may overwrite it.
  y = given(arguments[1]) ? y * along(arguments[1].toTensor(), y) : y.clone();
  if (given(arguments[2])) y.add_(along(arguments[2].toTensor(), y));
  torch::jit::push(stack, y.to(x.scalar_type()));
}

void install_sync_batch_norm(Loop& loop) {
  loop.compute.wrap(
      [&loop, &mode = loop.part<SyncBatchNorm>()](const auto& compute, const std::function<void()>& work) {
        const Interceptor convert([&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
          synchronise(*loop.config.group, mode, op, stack);
        });
        compute(work);
      });
  install_ddp(loop);
}

const bool kHasSyncBatchNorm = add_mode({
    .name = "ddp-sync-bn",
    .reach = Reach::Step,
    .features = {Feature::Reducer, Feature::SyncsBatchNorm},
    .needs =
        [](const TrainingConfig& config) {
          return config.scenario.has.batch_norm ? SkipReason() : "it has no batch norm";
        },
    .replicas = Replicas::Processes,
    .install = install_sync_batch_norm,
});

}  // namespace
}  // namespace lockstep
