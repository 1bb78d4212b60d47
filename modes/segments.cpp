#include "modes/segments.hpp"

#include "harness/torch/data/overrides.hpp"
#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/interceptor.hpp"
#include "harness/torch/train/kept_generator.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "harness/torch/train/pass.hpp"

namespace lockstep {
namespace {

constexpr std::int64_t kSegmentTrials = 4;

/// Follows the tensors of one forward pass from segment to segment.
class SegmentTrial {
 public:
  SegmentTrial(const Model& model, Segments& found) : found_(&found) {
    for (const auto& [name, tensor] : model.saved())
      owners_[tensor.unsafeGetTensorImpl()] = {name, model.parameters.find(name) != nullptr};
  }

  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    bool dependent = segment_ % 2 == 1;  // a stage that skips a region has nothing of what it makes
    for_each_tensor(torch::jit::last(stack, op.schema().arguments().size()),
                    [&](const at::Tensor& tensor) { dependent = use(tensor) || dependent; });
    op.callBoxed(stack);
    if (dependent)
      for_each_tensor(torch::jit::last(stack, op.schema().returns().size()),
                      [&](const at::Tensor& result) { make(result); });
  }

  at::Tensor region(const at::Tensor& x, const Context::Region& work, Context& context) {
    return segment_ % 2 == 1 ? work(x, context) : cross(work(cross(x), context));
  }

  [[nodiscard]] std::size_t boundaries() const { return segment_; }

 private:
  using Held = c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl>;  // so that no address is reused

  /// Whether it depends on a parameter.
  bool use(const at::Tensor& tensor) {
    if (const auto owner = owners_.find(tensor.unsafeGetTensorImpl()); owner != owners_.end()) {
      std::set<std::size_t> users = found_->users[owner->second.first];
      if (users.insert(segment_).second) found_->users.set(owner->second.first, users);
      return owner->second.second;
    }
    const auto made = made_.find(tensor.unsafeGetTensorImpl());
    if (made == made_.end()) return false;
    for (std::size_t boundary = made->second.second; boundary < segment_; ++boundary) found_->clean[boundary] = false;
    return true;
  }

  void make(const at::Tensor& tensor) {
    made_.insert_or_assign(tensor.unsafeGetTensorImpl(), std::pair{Held(tensor.getIntrusivePtr()), segment_});
  }

  /// The next segment gets another tensor, so that any later use of this one shows.
  at::Tensor cross(const at::Tensor& tensor) {
    at::Tensor passed = tensor.clone();
    if (found_->clean.size() < ++segment_) found_->clean.push_back(true);
    make(passed);
    return passed;
  }

  Segments* found_;
  std::size_t segment_ = 0;
  std::unordered_map<const c10::TensorImpl*, std::pair<std::string, bool>> owners_;
  std::unordered_map<const c10::TensorImpl*, std::pair<Held, std::size_t>> made_;
};

}  // namespace

Segments Segments::of(const TrainingConfig& given, const Model& model) {
  TrainingConfig config = given;
  config.timed = false;
  const KeptGenerator generator(config.device);
  const at::NoGradGuard no_grad;
  const Tensors buffers = copy_of(model.buffers);
  DataLoader loader(config);
  Segments found{.users = model.saved().map([](const at::Tensor&) { return std::set<std::size_t>(); })};
  for (std::int64_t step = 0; step < kSegmentTrials; ++step) {
    const Batch batch = loader.batch(step, loader.samples(step, config.seed).slice(0, 0, 2));
    const std::size_t earlier = found.clean.size();
    SegmentTrial trial(model, found);
    const detail::Overrides overrides{.region = std::bind_front(&SegmentTrial::region, &trial)};
    ForwardOptions options = ForwardOptions::of_step(config, step);
    options.overrides = &overrides;
    options.turn = step % std::max<std::size_t>(1, config.scenario.recipe.turns.size());
    const Interceptor follow(std::bind_front(&SegmentTrial::call, &trial));
    forward(config, model, batch, options, 1);
    found.steady = found.steady && (step == 0 || trial.boundaries() == earlier);
  }
  assign(model.buffers, buffers);
  return found;
}

}  // namespace lockstep
