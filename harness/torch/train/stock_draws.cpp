#include "harness/torch/train/stock_draws.hpp"

#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/kept_generator.hpp"
#include "harness/torch/train/pass.hpp"
#include "harness/torch/train/random_operators.hpp"

namespace lockstep {
namespace {

using Shape = std::vector<std::int64_t>;
/// The axis of a draw that runs over the samples, if one does.
using AxisOf = std::function<std::optional<std::int64_t>(const Shape&)>;

at::Tensor from(Noise& noise, at::IntArrayRef shape, bool normal) {
  return normal ? noise.normal(shape) : noise.uniform(shape);
}

/// An axis may hold several entries a sample, as when heads are folded into the batch.
at::Tensor keyed(Context& context, Shape shape, std::optional<std::int64_t> axis, bool normal) {
  if (!axis) {
    const auto key = static_cast<std::int64_t>(context.shared_uniform() * 0x1p24);
    Noise shared({at::scalar_tensor(key, at::kLong), detail::draws_of(context).back().new_zeros({1}), context.dtype()});
    return from(shared, shape, normal)[0];
  }
  std::rotate(shape.begin(), shape.begin() + *axis, shape.begin() + *axis + 1);
  return from(context, {c10::multiply_integers(shape) / context.rows()}, normal).view(shape).movedim(0, *axis);
}

enum class Keyed : std::uint8_t { No, OnDevice, OnHost };

/// Makes the call with the context's noise, if it is one whose noise can be replaced.
Keyed redraw(const c10::OperatorHandle& op, torch::jit::Stack& stack, Context& context, const AxisOf& axis_of) {
  const auto mask = [&](const at::Tensor& x, at::IntArrayRef shape, double probability) {
    const at::Tensor kept = keyed(context, shape.vec(), axis_of(shape.vec()), /*normal=*/false) >= probability;
    return kept.to(x.scalar_type()) / (probability < 1 ? 1 - probability : 1);
  };
  if (call_with_masks(op, stack, mask)) return Keyed::OnDevice;
  if (!only_draws(op)) return Keyed::No;

  const std::string& name = op.schema().name();
  if (name == "aten::rand" || name == "aten::rand_like" || name.starts_with("aten::randn")) {
    {
      const std::scoped_lock lock(global_generator_lock());
      op.callBoxed(stack);
    }
    const at::Tensor drawn = torch::jit::pop(stack).toTensor();
    const Shape shape = drawn.sizes().vec();
    torch::jit::push(stack, keyed(context, shape, axis_of(shape), name.starts_with("aten::randn")).to(drawn.options()));
    return Keyed::OnDevice;
  }
  call_with_seeds(op, stack, [&](at::IntArrayRef shape, std::optional<std::int64_t>& axis) {
    axis = axis_of(shape.vec());
    if (name == "aten::randperm") axis.reset();
    // The CPU's generator takes 32 bits of a seed.
    return axis ? context.integers(std::int64_t{1} << 32)
                : at::full({1}, static_cast<std::int64_t>(context.shared_uniform() * 0x1p24), at::kLong);
  });
  return Keyed::OnHost;
}

SampleAxes::key_type next_draw(Context& context) {
  return {context.training(), context.turn(), detail::draws_of(context).size()};
}

using Shapes = std::map<SampleAxes::key_type, Shape>;

Shapes shapes_drawn(const TrainingConfig& given, const Model& model, std::int64_t rows, StockDraws& found) {
  Shapes shapes;
  TrainingConfig config = given;
  config.stock_draws.clear();
  const detail::Overrides observed{.loss = [&](torch::nn::Module& member, const Batch& batch, Context& context) {
    const Interceptor observe([&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
      if (!may_draw(op)) return op.callBoxed(stack);
      const Keyed how = redraw(op, stack, context, [&](const Shape& shape) {
        shapes[next_draw(context)] = shape;
        return std::nullopt;
      });
      if (how == Keyed::OnHost) found.on_host = op.schema().name();
      if (how != Keyed::No) return;
      const KeptGenerator generator(config.device);
      op.callBoxed(stack);
      if (generator.moved()) found.unkeyed = op.schema().name();
    });
    return config.scenario.loss(member, batch, context);
  }};
  const Batch batch = DataLoader(config).batch(0, at::arange(rows, at::kLong));
  for (const bool training : {true, false}) {
    model.set_training(training);
    ForwardOptions options{
        .stream = ForwardOptions::of_step(config, 0).stream, .training = training, .overrides = &observed};
    for (; options.turn < std::max<std::size_t>(1, config.scenario.recipe.turns.size()); ++options.turn)
      forward_member(config, *model.members.front(), batch, options);
  }
  return shapes;
}

}  // namespace

StockDraws find_stock_draws(const TrainingConfig& given) {
  const KeptGenerator generator(given.device);
  TrainingConfig config = given;
  config.members = 1;
  const Model model = Model::build(config, config.device, config.seed);
  StockDraws found;
  const std::int64_t rows = config.batch >= 4 || config.scenario.has.batch_norm ? 2 : 1;
  const Shapes fewer = shapes_drawn(config, model, rows, found);
  if (fewer.empty()) return found;
  for (const auto& [draw, shape] : config.batch > 1 ? shapes_drawn(config, model, 2 * rows, found) : fewer) {
    const Shape& other = fewer.contains(draw) ? fewer.at(draw) : shape;
    std::optional<std::int64_t>& axis = found.axes[draw];
    for (std::size_t i = 0; i < std::min(shape.size(), other.size()) && !axis; ++i) {
      if (shape[i] == 2 * other[i]) axis = i;
    }
  }
  return found;
}

KeyedDraws::KeyedDraws(const TrainingConfig& config, Context& context) {
  if (config.stock_draws.empty()) return;
  interceptor_.emplace([&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    const auto axis_of = [&](const Shape& shape) {
      const auto found = config.stock_draws.find(next_draw(context));
      const std::optional<std::int64_t> axis = found != config.stock_draws.end() ? found->second : 0;
      const bool fits = axis && *axis < std::ssize(shape) && shape[*axis] % context.rows() == 0;
      return fits ? axis : std::nullopt;
    };
    if (!may_draw(op) || redraw(op, stack, context, axis_of) == Keyed::No) op.callBoxed(stack);
  });
}

}  // namespace lockstep
