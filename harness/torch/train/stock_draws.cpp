#include "harness/torch/train/stock_draws.hpp"

#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/kept_generator.hpp"
#include "harness/torch/train/pass.hpp"

namespace lockstep {
namespace {

using Shape = std::vector<std::int64_t>;
using Draws = std::function<at::Tensor(const Shape&, bool normal)>;

/// dropout(input, p, train), and its kin that work in place or on whole channels.
void drop(const std::string& name, torch::jit::Stack& stack, const Draws& draws) {
  const std::vector<c10::IValue> arguments = torch::jit::pop(stack, 3);
  const at::Tensor& x = arguments[0].toTensor();
  const double probability = arguments[1].toDouble();
  if (!arguments[2].toBool() || probability == 0) return torch::jit::push(stack, x);
  Shape shape = x.sizes().vec();
  if (name.starts_with("aten::feature") && shape.size() > 2) std::fill(shape.begin() + 2, shape.end(), 1);
  const at::Tensor mask =
      (draws(shape, false) >= probability).to(x.scalar_type()) / (probability < 1 ? 1 - probability : 1);
  torch::jit::push(stack, name.ends_with('_') ? x.mul_(mask) : x * mask);
}

/// Whether the operator is one whose noise can be replaced, which it then is.
bool redraw(const c10::OperatorHandle& op, torch::jit::Stack& stack, const Draws& draws) {
  const std::string& name = op.schema().name();
  const auto is = [&](std::initializer_list<const char*> names) {
    return std::ranges::find(names, name) != names.end();
  };
  if (is({"aten::dropout", "aten::dropout_", "aten::feature_dropout", "aten::feature_dropout_"})) {
    drop(name, stack, draws);
    return true;
  }
  if (!is({"aten::rand", "aten::rand_like", "aten::randn", "aten::randn_like"}) || op.schema().is_mutable())
    return false;
  op.callBoxed(stack);
  const at::Tensor drawn = torch::jit::pop(stack).toTensor();
  torch::jit::push(stack, draws(drawn.sizes().vec(), name.starts_with("aten::randn")).to(drawn.options()));
  return true;
}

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

using Shapes = std::map<SampleAxes::key_type, Shape>;

Shapes shapes_drawn(const TrainingConfig& config, const Model& model, std::int64_t rows,
                    std::optional<std::string>& unkeyed) {
  const Batch batch = DataLoader(config).batch(0, at::arange(rows, at::kLong));
  Shapes shapes;
  for (const bool training : {true, false}) {
    model.set_training(training);
    Context context({ForwardOptions::of_step(config, 0).stream, batch["sample"], config.dtype()}, training);
    const Interceptor observe([&](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
      if (!op.hasTag(at::Tag::nondeterministic_seeded) && op.schema().name().find("dropout") == std::string::npos) {
        return op.callBoxed(stack);
      }
      const auto note = [&](const Shape& shape, bool normal) {
        shapes[{training, detail::draws_of(context).size()}] = shape;
        return keyed(context, shape, std::nullopt, normal);
      };
      if (redraw(op, stack, note)) return;
      const KeptGenerator generator(config.device);
      op.callBoxed(stack);
      if (generator.moved()) unkeyed = op.schema().name();
    });
    config.scenario.loss(*model.members.front(), batch, context);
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
  const Shapes fewer = shapes_drawn(config, model, 2, found.unkeyed);
  if (fewer.empty()) return found;
  for (const auto& [draw, shape] : shapes_drawn(config, model, 4, found.unkeyed)) {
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
    const auto draws = [&](const Shape& shape, bool normal) {
      const auto found = config.stock_draws.find({context.training(), detail::draws_of(context).size()});
      return keyed(context, shape, found != config.stock_draws.end() ? found->second : std::optional<std::int64_t>(0),
                   normal);
    };
    if (!redraw(op, stack, draws)) op.callBoxed(stack);
  });
}

}  // namespace lockstep
