#include "harness/torch/train/pass.hpp"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/utils.h>

#include <stdexcept>

#include "harness/core/trace/key.hpp"
#include "harness/torch/data/hash.hpp"
#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/stock_draws.hpp"

namespace lockstep {

namespace {

/// Runs `work` while each carried buffer has only the rows of these samples. Returns those as it left them.
Tensors with_own_rows(const TrainingConfig& config, const torch::nn::Module& member, const Batch& batch,
                      const std::function<void()>& work) {
  const Tensors buffers = config.scenario.carried.empty() ? Tensors() : buffers_of(member);
  Tensors whole;
  const auto put_back = c10::make_scope_exit([&] {
    for (const auto& [name, all] : whole) buffers[name].set_data(all);
  });
  for (const auto& [name, axis] : config.scenario.carried) {
    whole.set(name, buffers[name].detach());
    buffers[name].set_data(whole[name].index_select(axis, batch[kPlace]));
  }
  work();
  Tensors rows;
  for (const auto& [name, axis] : config.scenario.carried)
    rows.set("carried/" + name, buffers[name].detach().movedim(axis, 0).to(whole[name].scalar_type()));
  return rows;
}

}  // namespace

ForwardOptions ForwardOptions::of_step(const TrainingConfig& config, std::int64_t step) {
  return {.stream = at::scalar_tensor(stream_key(config.seed, Purpose::Forward, step), at::kLong),
          .turn = config.turn_of(step)};
}

ForwardOptions ForwardOptions::of_evaluation(const TrainingConfig& config, std::int64_t step) {
  return {.stream = at::scalar_tensor(stream_key(config.seed, Purpose::Evaluation, step), at::kLong),
          .training = false,
          .turn = config.turn_of(step)};
}

Pass forward_member(const TrainingConfig& config, torch::nn::Module& member, const Batch& batch,
                    const ForwardOptions& options) {
  Context context({options.stream, batch["sample"], config.dtype()}, options.training, options.overrides, options.turn);
  Loss loss;
  const Tensors carried = with_own_rows(config, member, batch, [&] {
    // TorchScript's optimizer would put other operators in the place of dropout and batch norm.
    const torch::jit::GraphOptimizerEnabledGuard as_written(false);
    const KeyedDraws keyed(config, context);
    const bool replaced = options.overrides != nullptr && options.overrides->loss;
    loss = (replaced ? options.overrides->loss : config.scenario.loss)(member, batch, context);
  });
  const std::int64_t rows = rows_of(batch);
  if (!loss.per_sample.defined()) throw std::runtime_error("the loss is undefined; set Loss::per_sample");
  const bool scalar = loss.per_sample.dim() == 0;
  if (!scalar && loss.per_sample.sizes() != at::IntArrayRef{rows}) {
    throw std::runtime_error(fmt::format(
        "the loss has the shape [{}]; it must be a scalar, or have one value a sample, [{}]: reduce over every "
        "dimension but the first",
        fmt::join(loss.per_sample.sizes(), ", "), rows));
  }
  Pass pass{.loss = scalar ? loss.per_sample * config.weight_of(batch) : loss.per_sample.sum(), .rows = carried};
  if (config.timed) return pass;
  for (std::size_t count = 0; const at::Tensor& draw : detail::draws_of(context))
    pass.rows.set(fmt::format("noise/{}", count++), draw);
  for (const auto& [name, output] : loss.outputs) {
    if (!output.defined() || output.dim() == 0 || output.size(0) != rows) {
      throw std::runtime_error(fmt::format("the output '{}' must have one row for each of the {} samples", name, rows));
    }
    pass.rows.set("output/" + name, output.detach());
  }
  // Only an evaluation takes the whole batch in every mode.
  if (!scalar || !options.training) pass.rows.set(kSampleLoss, loss.per_sample.detach().expand({rows}));
  return pass;
}

Pass forward(const TrainingConfig& config, const Model& model, const Batch& batch, const ForwardOptions& options,
             double weight) {
  std::vector<at::Tensor> losses;
  std::vector<Tensors> rows;
  ForwardOptions own = options;
  for (const auto& member : model.members) {
    if (!losses.empty()) own.stream = own.stream + 1;
    Pass pass = forward_member(config, *member, batch, own);
    if (!config.ensemble) return {.loss = pass.loss / weight, .rows = std::move(pass.rows)};
    losses.push_back(pass.loss);
    rows.push_back(pass.rows.map([](const at::Tensor& tensor) { return tensor.unsqueeze(0); }));
  }
  return {.loss = at::stack(losses).sum() / weight,
          .rows = join(rows).map([](const at::Tensor& tensor) { return tensor.transpose(0, 1); })};
}

Pass join(const std::vector<Pass>& parts) {
  at::Tensor loss;
  std::vector<Tensors> rows;
  for (const Pass& part : parts) {
    loss = loss.defined() ? loss + part.loss.detach().to(loss.device()) : part.loss.detach();
    rows.push_back(part.rows);
  }
  return {.loss = loss, .rows = join(rows)};
}

Tensors take_carried(Pass& pass) {
  Tensors carried = pass.rows.under("carried/");
  if (!carried.empty()) pass.rows = without(pass.rows, {"carried"});
  return carried;
}

void carry_over(const TrainingConfig& config, const Model& model, const Tensors& carried) {
  for (const auto& [name, rows] : carried)
    model.buffers[name].detach().movedim(config.scenario.carried[name], 0).slice(0, 0, rows.size(0)).copy_(rows);
}

Tensors evaluate_with(const TrainingConfig& config, const Model& model, const Tensors& average, const Batch& batch,
                      std::int64_t step) {
  const torch::NoGradGuard no_grad;
  Tensors live;
  if (!average.empty()) {
    live = copy_of(model.saved());
    assign(model.parameters, average);
    model.after_update(config);
  }
  model.set_training(false);
  const Pass pass = forward(config, model, batch, ForwardOptions::of_evaluation(config, step), 1);
  model.set_training(true);
  Tensors results;
  results.merge(copy_of(pass.rows.under("output/")), "eval/");
  assign_with_shapes(model.saved(), live);
  return results;
}

}  // namespace lockstep
