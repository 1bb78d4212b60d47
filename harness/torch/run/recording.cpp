#include "harness/torch/run/recording.hpp"

#include <fmt/format.h>

#include "harness/torch/run/environment.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/narrowing.hpp"
#include "harness/torch/run/records.hpp"
#include "harness/torch/train/stock_draws.hpp"
#include "harness/torch/train/vetting.hpp"

namespace lockstep {

void record_case(const Case& chosen, TraceWriter& trace, const Progress& progress) {
  const Determinism determinism;
  TrainingConfig config = chosen.config;
  vet_scenario(config);
  if (chosen.options.float64) config.storage = config.arithmetic = Precision::Float64;
  const StockDraws draws = find_stock_draws(config);
  config.stock_draws = draws.axes;
  const std::unique_ptr<Training> trainer = chosen.candidate(config);
  const Tensors initial = trainer->enter();

  Header& header = trace.header;
  header.env = describe_environment();
  header.env.merge({{"case", chosen.name}, {"seed", std::to_string(config.seed)}, {"device", config.device.str()}});
  header.records.insert({Kind::Noise, Kind::GradientNorm});
  header.follows = !chosen.options.follow.empty();
  if (draws.unkeyed) header.declares.insert(declared::kOwnNoise);
  if (config.contract != Contract{} && !header.follows) header.declares.insert(declared::kBatchNormPerPiece);
  for (const auto& parameter : initial.under("param/")) header.order.push_back(parameter.first);
  trace.add(as_record(initial));

  Narrowing narrowing;
  for (std::int64_t step = 0; step < chosen.options.steps; ++step) {
    progress(fmt::format("{}: recording step {} of {}", chosen.name, step + 1, chosen.options.steps));
    if (step > 0) trainer->enter();
    const bool watched = config.storage == Precision::Float64 && chosen.options.operator_log.empty();
    const Tensors record = watched ? narrowing.watch([&] { return trainer->step(); }) : trainer->step();
    header.precision = std::max(config.arithmetic, narrowing.coarsest());
    trace.add(as_record(record));
  }
}

void follow_trace(Loop& loop, const std::string& folder) {
  const auto trace = std::make_shared<const Trace>(folder);
  const auto inputs = std::make_shared<Batch>();
  loop.between_steps.then([&loop, trace, inputs] {
    Tensors state;
    for (const auto& [key, tensor] : as_tensors(trace->read(loop.index - 1))) {
      if (is_state(kind_of(key))) state.set(key, tensor);
    }
    loop.load(state);
    *inputs = as_tensors(trace->read(loop.index).under("input/"));
  });
  loop.sample = [inputs] { return (*inputs)["sample"]; };
  loop.draw.wrap([inputs](const auto& draw, const at::Tensor& samples) {
    const at::Tensor rows = ((*inputs)["sample"] == samples.unsqueeze(1)).to(at::kByte).argmax(1);
    Batch batch;
    // The trace has widened masks and small integers, and the scenario's own batch tells their types.
    for (const auto& [name, own] : draw(samples))
      batch.set(name, (*inputs)[name].index_select(0, rows).to(own.options()));
    return batch;
  });
}

}  // namespace lockstep
