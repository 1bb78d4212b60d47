#include "harness/torch/train/pass.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <torch/utils.h>

#include <stdexcept>

#include "harness/torch/data/hash.hpp"
#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/stock_draws.hpp"

namespace lockstep {

ForwardOptions ForwardOptions::of_step(const TrainingConfig& config, std::int64_t step) {
  return {.stream = at::scalar_tensor(stream_key(config.seed, Purpose::Forward, step), at::kLong)};
}

ForwardOptions ForwardOptions::of_evaluation(const TrainingConfig& config, std::int64_t step) {
  return {.stream = at::scalar_tensor(stream_key(config.seed, Purpose::Evaluation, step), at::kLong),
          .training = false};
}

Pass forward_member(const TrainingConfig& config, torch::nn::Module& member, const Batch& batch,
                    const ForwardOptions& options) {
  Context context({options.stream, batch["sample"], config.dtype()}, options.training, options.overrides);
  const Loss loss = [&] {
    const KeyedDraws keyed(config, context);
    const bool replaced = options.overrides != nullptr && options.overrides->loss;
    return (replaced ? options.overrides->loss : config.scenario.loss)(member, batch, context);
  }();
  const std::int64_t rows = rows_of(batch);
  if (!loss.per_sample.defined()) throw std::runtime_error("the loss is undefined; set Loss::per_sample");
  if (loss.per_sample.dim() != 1 || loss.per_sample.size(0) != rows) {
    throw std::runtime_error(fmt::format(
        "the loss has the shape [{}]; it must have one value a sample, [{}]: reduce over every dimension but the first",
        fmt::join(loss.per_sample.sizes(), ", "), rows));
  }

  Pass pass{.loss = loss.per_sample.sum()};
  if (config.timed) return pass;
  for (const at::Tensor& draw : detail::draws_of(context))
    pass.rows.set(fmt::format("noise/{}", pass.rows.size()), draw);
  for (const auto& [name, output] : loss.outputs) {
    if (!output.defined() || output.dim() == 0 || output.size(0) != rows) {
      throw std::runtime_error(fmt::format("the output '{}' must have one row for each of the {} samples", name, rows));
    }
    pass.rows.set("output/" + name, output.detach());
  }
  pass.rows.set("output/sample_loss", loss.per_sample.detach());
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
  assign(model.saved(), live);
  return results;
}

}  // namespace lockstep
