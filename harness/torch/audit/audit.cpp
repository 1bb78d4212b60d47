#include "harness/torch/audit/audit.hpp"

#include <fmt/format.h>
#include <torch/csrc/autograd/graph_task.h>

#include <atomic>
#include <mutex>
#include <set>

#include "harness/torch/audit/rerun.hpp"
#include "harness/torch/train/operator_watch.hpp"

namespace lockstep {
namespace {

Finding kernel_error(const Call& call, const Accuracy& accuracy, const std::string& phase) {
  const std::string how =
      std::isfinite(accuracy.error)
          ? fmt::format("is off by {:.3g} eps of its size and sensitivity, where rounding explains {:.3g}",
                        accuracy.error, accuracy.bound)
          : "has other indices, decisions or infinities";
  return {.tensor = "kernel/" + name_of(call.op),
          .phase = phase,
          .cause = Cause::KernelError,
          .evidence = {signature_of(call.op, call.arguments),
                       fmt::format("Against the same call in float64, its {} {}.", accuracy.result, how)},
          .advice = std::string(advice_for(Cause::KernelError))};
}

/// Runs the call on the stack, and judges it.
std::optional<Accuracy> run_and_rerun(const Call& call, torch::jit::Stack& stack) {
  const std::vector<c10::IValue> after = torch::jit::last(stack, call.arguments.size()).vec();
  call.op.callBoxed(stack);
  const at::NoGradGuard no_grad;
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
  return rerun(call, after, torch::jit::last(stack, call.op.schema().returns().size()));
}

class Audit final : public WatchedLoop {
 public:
  explicit Audit(std::unique_ptr<Loop> watched) : WatchedLoop(std::move(watched)) {
    loop().differentiate.wrap([this](const auto& differentiate, const MicroBatch& micro_batch) {
      stage_ = Stage::Passes;
      Pass pass = differentiate(micro_batch);
      stage_ = Stage::Update;
      return pass;
    });
  }

  Tensors step() override {
    stage_ = Stage::Batch;
    const OperatorWatch watch([this](const c10::OperatorHandle& op, torch::jit::Stack& stack) { audit(op, stack); },
                              OperatorWatch::Depth::Kernels);
    Tensors record = loop().step();
    ++tally_.steps;
    return record;
  }

  Judgement audited() override {
    tally_.unjudged.assign(not_audited_.begin(), not_audited_.end());
    tally_.verdict = tally_.finding ? Verdict::Diverged : Verdict::Equivalent;
    return tally_;
  }

 private:
  enum class Stage : std::uint8_t { Batch, Passes, Update };

  [[nodiscard]] const char* phase() const {
    if (stage_ != Stage::Passes) return stage_ == Stage::Batch ? "in the batch" : "in the update";
    return torch::autograd::get_current_graph_task_id() >= 0 ? "in the backward pass" : "in the forward pass";
  }

  bool is_due(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
    if (!rounds(op, arguments)) return false;
    const std::scoped_lock lock(mutex_);
    // One rank cannot repeat a collective alone, and a mode without float64 may misread it in its own operators.
    const std::string& name = op.schema().name();
    if (name.starts_with("c10d::") || (!loop().config.has_float64 && !name.starts_with("aten::"))) {
      not_audited_.insert(name);
      return false;
    }
    return !tally_.finding && (tally_.steps == 0 || seen_.insert(signature_of(op, arguments)).second);
  }

  void audit(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    const c10::ArrayRef<c10::IValue> arguments = torch::jit::last(stack, op.schema().arguments().size());
    if (!is_due(op, arguments)) return op.callBoxed(stack);
    const Call call{.op = op, .arguments = copies_of(arguments)};
    const std::optional<Accuracy> accuracy = run_and_rerun(call, stack);

    const std::scoped_lock lock(mutex_);
    if (!accuracy) {
      not_audited_.insert(op.schema().name());
    } else if (accuracy->error <= accuracy->bound) {
      ++tally_.tensors;

      tally_.allowance_used = std::max(tally_.allowance_used, accuracy->error / accuracy->bound);
    } else if (!tally_.finding) {
      tally_.finding = kernel_error(call, *accuracy, phase());
      tally_.finding->step = tally_.steps;
      try {
        tally_.finding->saved = call.save();
      } catch (const std::exception& error) {
        tally_.finding->evidence.push_back(fmt::format("Its inputs were not saved: {}", error.what()));
      }
    }
  }

  std::atomic<Stage> stage_ = Stage::Batch;
  std::mutex mutex_;
  Judgement tally_{.check = kKernelCheck, .precision = loop().config.arithmetic};
  std::set<std::string> seen_;
  std::set<std::string> not_audited_;
};

}  // namespace

std::unique_ptr<Training> under_audit(std::unique_ptr<Loop> loop) { return std::make_unique<Audit>(std::move(loop)); }

Judgement replay_call(const std::filesystem::path& file) {
  const Call call = Call::load(file);
  if (!call.op.schema().is_mutable() && call.op.schema().returns().empty()) {
    throw std::runtime_error(fmt::format("{} calls {}, which computes nothing", file.string(), name_of(call.op)));
  }
  torch::jit::Stack stack = copies_of(call.arguments);
  Judgement result{.check = kKernelCheck, .steps = 1, .tensors = 1};
  for_each_tensor(stack, [&](const at::Tensor& input) {
    result.precision = std::max(result.precision, precision_of(input.scalar_type()));
  });
  const std::optional<Accuracy> accuracy = run_and_rerun(call, stack);
  if (!accuracy) {
    result.reason = name_of(call.op) + " has no float64 kernel to hold it to.";
  } else if (accuracy->error <= accuracy->bound) {
    result.verdict = Verdict::Equivalent;
    result.allowance_used = accuracy->error / accuracy->bound;
  } else {
    result.verdict = Verdict::Diverged;
    result.finding = kernel_error(call, *accuracy, "run alone");
  }
  return result;
}

}  // namespace lockstep
