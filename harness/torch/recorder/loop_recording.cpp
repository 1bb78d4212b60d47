// Writes one run of a user's loop as a trace.
#include <ATen/Parallel.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/version.h>

#include "harness/core/judge/margins.hpp"
#include "harness/core/trace/safetensors.hpp"
#include "harness/core/trace/writer.hpp"
#include "harness/torch/recorder/loop_observer.hpp"
#include "harness/torch/recorder/step_watch.hpp"
#include "harness/torch/train/jitter.hpp"
#include "harness/torch/train/optimizer_state.hpp"
#include "harness/torch/train/records.hpp"

namespace lockstep {
namespace {

std::filesystem::path file_aside(const std::filesystem::path& trace, std::int64_t step) {
  return trace / fmt::format("aside-{:06}.safetensors", step);
}

class LoopRecording final : public detail::LoopObserver {
 public:
  LoopRecording(Request given, Trainees all)
      : LoopObserver(std::move(given), std::move(all)),
        leader_(request().follow.empty() ? std::nullopt : std::optional<Trace>(request().follow)),
        arithmetic_(request().run, leader_ ? &leader_->header() : nullptr),
        writer_(request().trace, /*overwrite=*/false) {
    if (request().run.float64) trainees().widen();
    describe(writer_.header);
    write({});
    begin_step();
  }

  void compare(const std::string& name, const at::Tensor& value) override { watch_->add_output(name, value); }

  void finish() override {
    watch_.reset();
    writer_.close();
  }

 private:
  void describe(Header& header) const {
    header.asked = std::min(request().steps, leader_ ? leader_->header().steps : request().steps);
    header.follows = leader_.has_value();
    header.records = {Kind::Draw,         Kind::Output,    Kind::Loss,   Kind::Gradient,      Kind::GradientNorm,
                      Kind::LearningRate, Kind::Parameter, Kind::Buffer, Kind::OptimizerState};
    header.declares = {declared::kInferredLoss, declared::kRerun};
    header.setup.own_loop = true;
    header.setup.replicas = 1;
    header.env = {{"torch", TORCH_VERSION},
                  {"device", trainees().device().str()},
                  {"threads", std::to_string(at::get_num_threads())}};
    trainees().describe(header);
    if (!leader_) return;
    const Header& led = leader_->header();
    // It does not know which of its narrow tensors the other side shares.
    if (request().run.float64) header.declares.insert({declared::kRoundedEarly, declared::kLeaderRoundedEarly});
    if (!led.declares.contains(declared::kOwnNoise)) header.declares.insert(declared::kReplayedNoise);
    if (const std::string* theirs = led.env.find("optimizers");
        theirs != nullptr && *theirs != header.env["optimizers"])
      header.declares.insert(declared::kOtherOptimizer);
  }

  /// A follower has recorded its own state, so that the two are compared, and now goes on from the leader's.
  void begin_step() {
    const std::int64_t step = writer_.header.steps;
    std::optional<LedStep> led;
    if (leader_) {
      trainees().load(as_tensors(only(leader_->read(step - 1).taken, holds_state)));
      Jitter jitter = Jitter::of_probe(0, step, request().run.variation);
      for (const auto& [name, tensor] : trainees().model().parameters) jitter.apply(tensor.variable_data());
      for (const auto& [name, tensor] : trainees().model().buffers)
        tensor.variable_data().copy_(jitter.applied_to(tensor.variable_data()));
      led = {.record = as_tensors(leader_->read(step).taken)};
      if (const auto file = file_aside(leader_->folder(), step); std::filesystem::exists(file))
        led->aside = as_tensors(read_safetensors(file, [](const std::string&) { return true; }));
    }
    watch_.emplace(trainees().model(), request().run, arithmetic_, std::move(led));
  }

  at::Tensor update(torch::optim::Optimizer& optimizer, const Closure& closure) override {
    const Tensors& held = trainees().held_by(trainees().place_of(optimizer));
    for (const torch::optim::OptimizerParamGroup& group : optimizer.param_groups()) {
      if (is_stock(optimizer)) watch_->add_rate(group.options().get_lr());
    }
    int calls = 0;
    const Closure watched = [&] {
      watch_->updating = false;
      if (++calls > 1) writer_.header.declares.insert(declared::kPassesInUpdate);
      at::Tensor loss = closure();
      watch_->updating = true;
      watch_->exchange_gradients(held);
      return loss;
    };
    if (!closure) watch_->exchange_gradients(held);
    watch_->updating = true;
    const auto leave = c10::make_scope_exit([this] { watch_->updating = false; });
    return optimizer.step(closure ? watched : nullptr);
  }

  bool end_step() override {
    const LedStep own = watch_->close();
    Header& header = writer_.header;
    if (watch_->had_own_noise()) {
      header.declares.insert(declared::kOwnNoise);
      header.declares.erase(declared::kReplayedNoise);
    }
    watch_.reset();
    if (own.record.find("loss") == nullptr) header.records.erase(Kind::Loss);
    if (!leader_) write_safetensors(file_aside(writer_.folder(), header.steps), as_record(own.aside));
    write(own.record);
    if (header.steps < header.asked) begin_step();
    return header.steps < header.asked;
  }

  void write(Tensors record) {
    const Run& run = request().run;
    const Tensors state = trainees().state();
    // Of the state, the layers' check judges only the buffers, and updates in 16 bits.
    const bool rounds_updates = leader_ && leader_->header().setup.formats.storage > Precision::Float32;
    if (!leader_ || !run.cuts || rounds_updates) record.merge(state);
    record.merge(state.under("buffer/"), "buffer/");
    arithmetic_.describe(writer_.header);
    const auto wanted = [&](const std::string& key) {
      return run.variation.probe == 0 || tolerance::is_measured(kind_of(key));
    };
    writer_.add({.taken = only(as_record(record), wanted)}, leader_ ? leader_->verify(writer_.header.steps).own : "");
  }

  /// TorchScript's optimizer would put other operators in the place of dropout and of the layers.
  torch::jit::GraphOptimizerEnabledGuard as_written_{false};
  std::optional<Trace> leader_;
  Arithmetic arithmetic_;
  TraceWriter writer_;
  std::optional<StepWatch> watch_;
};

}  // namespace

std::unique_ptr<detail::LoopObserver> record_loop(Request request, Trainees trainees) {
  return std::make_unique<LoopRecording>(std::move(request), std::move(trainees));
}

}  // namespace lockstep
