#include "harness/torch/train/cuts.hpp"

#include <ATen/ATen.h>
#include <fmt/format.h>

#include <deque>
#include <set>

#include "harness/core/trace/cut.hpp"
#include "harness/torch/train/softmax_sums.hpp"

namespace lockstep {
namespace {

/// A micro-batch goes by the index of its first sample, which is the same on whatever replica it is.
std::string part_for(const at::Tensor& samples) { return std::to_string(samples[0].item<std::int64_t>()); }

class CutKeeper final : public CutVisitor {
 public:
  /// The samples are on the host.
  explicit CutKeeper(const at::Tensor& samples) : part_(part_for(samples)) {
    kept.set(cut::key_of(cut::kSamples, part_), samples.clone());
  }

  at::Tensor visit(const std::string& name, const at::Tensor& values, bool stacked) override {
    if (!stacked) kept.set(cut::key_of(name, part_), values);
    // The first member's module stands for all.
    for (std::int64_t member = 0; stacked && member < values.size(0); ++member)
      kept.set(cut::key_of(fmt::format("{}{}", member, name.substr(name.find('.'))), part_), values[member]);
    return {};
  }

  [[nodiscard]] bool takes_any_device() const override { return true; }

  Tensors kept;

 private:
  std::string part_;
};

class CutLeader final : public WatchedLoop {
 public:
  explicit CutLeader(std::unique_ptr<Loop> watched) : WatchedLoop(std::move(watched)), finder_(loop().unbatch) {
    loop().forward.wrap([this](const auto& forward, const MicroBatch& micro_batch) {
      const auto keeper = std::make_shared<CutKeeper>(micro_batch.batch["sample"].cpu());
      bool whole = micro_batch.last && loop().config.replicas == 1;
      {
        const std::scoped_lock lock(mutex_);
        whole = whole && keepers_.empty();
        keepers_.push_back(keeper);
      }
      Pass pass;
      const auto watched = finder_.forward(*micro_batch.model, keeper, [&] {
        const bool stacks = loop().config.has(Feature::StacksMembers);
        if (!whole) finder_.watch_partial_sums(stacks ? loop().parameters : micro_batch.model->parameters, stacks);
        return (pass = forward(micro_batch)).loss;
      });
      if (loop().config.has(Feature::Stages)) in_flight_.push_back(watched);
      return pass;
    });
    loop().backward_pass.wrap([this](const auto& backward_pass, const MicroBatch& micro_batch, const Pass& pass) {
      if (!in_flight_.empty()) {
        finder_.return_to(*micro_batch.model, in_flight_.front());
        in_flight_.pop_front();
      }
      backward_pass(micro_batch, pass);
    });
    loop().compute.wrap(
        [this](const auto& compute, const std::function<void()>& work) { compute([&] { finder_.watch(work); }); });
    if (auto& linear = loop().overrides.linear) {
      linear = [own = linear](const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
        return CutFinder::as_dense_layer(x, weight, bias, [&] { return own(x, weight, bias); });
      };
    }
  }

  Tensors step() override {
    Tensors record = loop().step();
    // An optimizer that evaluates the loss again takes the same samples, and only their first pass is judged.
    for (const auto& keeper : std::exchange(keepers_, {})) {
      if (record.find(keeper->kept.begin()->first) == nullptr) record.merge(keeper->kept);
      keeper->kept = {};
    }
    return record;
  }

 private:
  CutFinder finder_;
  std::mutex mutex_;
  std::vector<std::shared_ptr<CutKeeper>> keepers_;
  std::deque<std::shared_ptr<CutFinder::Pass>> in_flight_;  ///< in a pipeline
};

/// The gradients are those of the loop that ships, so the layers' check also holds that to its twin.
class WithTwin final : public WatchedLoop {
 public:
  WithTwin(std::unique_ptr<Loop> shipped, std::unique_ptr<Loop> twin)
      : WatchedLoop(std::move(shipped)), twin_(twin.get()), leader_(std::move(twin)) {}

  Tensors enter() override {
    leader_.enter();
    return loop().enter();
  }

  Tensors step() override {
    assign(twin_->parameters, loop().parameters);
    assign(twin_->model.buffers, loop().model.buffers);
    const Tensors with_cuts = leader_.step();
    Tensors record = loop().step();
    for (const auto& [key, tensor] : with_cuts) {
      if (key.starts_with("cut/")) record.set(key, tensor);
    }
    return record;
  }

 private:
  Loop* twin_;
  CutLeader leader_;
};

/// The axis along which the parts make up the whole, if there is one.
std::optional<std::int64_t> joining_axis(const std::vector<at::Tensor>& parts, at::IntArrayRef whole) {
  for (std::int64_t axis = 0; axis < std::ssize(whole); ++axis) {
    std::int64_t length = 0;
    const auto fits = [&](const at::Tensor& part) {
      std::vector<std::int64_t> shape = part.sizes().vec();
      if (shape.size() == whole.size()) length += std::exchange(shape[axis], whole[axis]);
      return whole == shape;
    };
    if (std::ranges::all_of(parts, fits) && length == whole[axis]) return axis;
  }
  return std::nullopt;
}

}  // namespace

std::unique_ptr<Training> with_cuts(std::unique_ptr<Loop> loop) { return std::make_unique<CutLeader>(std::move(loop)); }

std::unique_ptr<Training> with_cuts_of_twin(std::unique_ptr<Loop> shipped, std::unique_ptr<Loop> twin) {
  return std::make_unique<WithTwin>(std::move(shipped), std::move(twin));
}

class CutFollower::Visitor final : public CutVisitor {
 public:
  /// It shares nothing, unless its samples are some of the leader's micro-batches in a row.
  Visitor(std::shared_ptr<Shared> shared, at::Tensor samples) : shared_(std::move(shared)) {
    while (samples.size(0) > 0) {
      const at::Tensor* led = shared_->leader.find(cut::key_of(cut::kSamples, parts_.emplace_back(part_for(samples))));
      if (led == nullptr || !led->equal(samples.slice(0, 0, led->size(0)))) {
        parts_.clear();
        return;
      }
      samples = samples.slice(0, led->size(0));
    }
  }

  at::Tensor visit(const std::string& name, const at::Tensor& values, bool /*stacked*/) override {
    Tensors& own = shared_->own;
    if (const std::string place = cut::key_of(name, cut::kOrder); own.find(place) == nullptr)
      own.set(place, at::scalar_tensor(std::ssize(own), at::kLong));

    std::vector<at::Tensor> led;
    for (const std::string& part : parts_) {
      if (const at::Tensor* found = shared_->leader.find(cut::key_of(name, part)))
        led.push_back(found->to(values.device()));
    }
    const auto axis = !led.empty() && led.size() == parts_.size() ? joining_axis(led, values.sizes()) : std::nullopt;
    if (!axis) return {};
    for (std::int64_t start = 0, part = 0; part < std::ssize(led); start += led[part++].size(*axis))
      own.set(cut::key_of(name, parts_[part]),
              led.size() == 1 ? values : values.narrow(*axis, start, led[part].size(*axis)));
    const at::Tensor whole = led.size() == 1 ? led.front() : at::cat(led, *axis);
    const bool taken = shared_->reach == 0 || ((whole - values).norm() <= shared_->reach * values.norm()).item<bool>();
    return taken ? whole : at::Tensor();
  }

  void called(std::string_view name) override {
    if (called_.emplace(name).second) shared_->own.set(cut::key_of(name, cut::kCalled), at::ones({}, at::kLong));
  }

  [[nodiscard]] bool writes() const override { return true; }
  [[nodiscard]] bool takes_any_device() const override { return true; }

 private:
  std::shared_ptr<Shared> shared_;
  std::vector<std::string> parts_;
  std::set<std::string> called_;
};

CutFollower::CutFollower(const Tensors& leader, double reach)
    : shared_(std::make_shared<Shared>(Shared{.leader = leader, .reach = reach})) {}

Pass CutFollower::forward(const Model& model, const Batch& samples, const std::function<Pass()>& pass) {
  Pass made;
  finder_.forward(model, std::make_shared<Visitor>(shared_, samples["sample"].cpu()), [&] {
    const Interceptor as_fused_kernels_round(round_softmax_sums);
    finder_.watch([&] { made = pass(); });
    return made.loss;
  });
  return made;
}

}  // namespace lockstep
