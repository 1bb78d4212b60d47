#include "modes/fsdp.hpp"

#include <c10/util/ScopeExit.h>

#include "harness/torch/train/interceptor.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "harness/torch/train/registry.hpp"
#include "modes/ranks.hpp"
#include "modes/segments.hpp"

namespace lockstep {
namespace {

/// Moves the blocks in and out of memory as the passes go.
class BlockTraffic {
 public:
  using Block = Fsdp::Block;

  explicit BlockTraffic(Loop& loop)
      : loop_(&loop), mode_(&loop.part<Fsdp>()), group_(&group_along(loop.config, Axis::Shard)) {}

  /// Before another mode has changed the model.
  void find_regions() {
    const Traits& has = loop_->config.scenario.has;
    // A backward pass within the forward pass would need a block that has been let go.
    if (has.regions && !has.inner_backward) users_ = Segments::of(loop_->config, loop_->model).users;
  }

  /// From now on the loop's parameters are the shards, and the modules' own are in `modules()`.
  void shard() {
    modules_ = loop_->model;
    std::map<std::pair<std::size_t, at::ScalarType>, Tensors> by_region;
    for (const auto& [name, parameter] : modules_.parameters) {
      const std::set<std::size_t>* users = users_.find(name);
      const bool in_one = users != nullptr && users->size() == 1 && *users->begin() % 2 == 1;
      by_region[{in_one ? *users->begin() : 0, parameter.scalar_type()}].set(name, parameter);
    }
    for (const auto& [region, parameters] : by_region) add_block(parameters, /*root=*/region.first == 0);
    loop_->model.parameters = loop_->parameters;
  }

  [[nodiscard]] const Model& modules() const { return modules_; }
  [[nodiscard]] const FlatShards* layout_of(const Key& key, const at::Tensor& tensor) const {
    Block* const* block = by_name_.find(key.name);
    return block != nullptr && (*block)->layout.holds(key, tensor) ? &(*block)->layout : nullptr;
  }

  void begin_step() {
    for (Block& block : mode_->blocks) block.gradients.reset();
    used_ = modules_.parameters.map([](const at::Tensor&) { return false; });
  }

  /// Gathers a block when an operator first asks for one of its parameters, so the model needs no hooks.
  void compute(const std::function<void()>& work) {
    for (Block& block : mode_->blocks) {
      if (block.root) use(block);
    }
    if (std::ranges::all_of(mode_->blocks, &Block::root)) return work();
    const Interceptor watch([this](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
      for_each_tensor(torch::jit::last(stack, op.schema().arguments().size()), [this](const at::Tensor& tensor) {
        if (const auto found = by_tensor_.find(tensor.unsafeGetTensorImpl()); found != by_tensor_.end())
          use(*found->second);
      });
      op.callBoxed(stack);
    });
    work();
  }

  at::Tensor region(const std::function<at::Tensor()>& work) {
    if (in_region_ || in_backward_) return work();
    in_region_.emplace();
    const auto leave = c10::make_scope_exit([this] { in_region_.reset(); });
    at::Tensor result = work();
    if (in_region_->empty()) return result;
    // Autograd runs its nodes last first. So this copy's comes before all of the region's, and after every later one.
    result = result.clone();
    if (!result.requires_grad()) {
      for (Block* block : *in_region_) block->stays = true;
      return result;
    }
    for (Block* block : *in_region_) release(*block);
    result.register_hook([this, blocks = *in_region_](const at::Tensor&) {
      reduce_gathered(/*even_staying=*/false);
      for (Block* block : blocks) gather(*block);
    });
    return result;
  }

  void backward(const std::function<void()>& work, bool last) {
    in_backward_ = true;
    const auto leave = c10::make_scope_exit([this] { in_backward_ = false; });
    work();
    reduce_gathered(/*even_staying=*/true);
    if (!last) return;
    for (Block& block : mode_->blocks) {
      if (block.gradients.defined()) mode_->all_reduce(block);
    }
    for (const std::string& name : used_on_any_rank(used_, data_group(loop_->config)))
      loop_->parameters[name].mutable_grad() = by_name_[name]->layout.shard_in(by_name_[name]->gradients, name);
  }

  /// For code that changes the whole model.
  void with_all_gathered(const std::function<void()>& work) {
    for (Block& block : mode_->blocks) gather(block);
    work();
    for (Block& block : mode_->blocks) {
      block.slice.copy_(block.layout.slice_of(block.whole));
      release(block);
    }
  }

 private:
  void add_block(const Tensors& parameters, bool root) {
    Block& block =
        mode_->blocks.emplace_back(Block{.parameters = parameters, .layout = {parameters, *group_}, .root = root});
    block.whole = parameters.begin()->second.detach().new_zeros({block.layout.size()});
    for (const auto& [name, parameter] : parameters) {
      parameter.set_data(block.layout.tensor_in(block.whole, name).copy_(parameter.detach()));
      by_name_.set(name, &block);
      by_tensor_[parameter.unsafeGetTensorImpl()] = &block;
    }
    block.slice = block.layout.slice_of(block.whole).clone();
    for (const auto& [name, parameter] : parameters)
      loop_->parameters.set(
          name, block.layout.shard_in(block.slice, name).detach().requires_grad_(parameter.requires_grad()));
    release(block);
  }

  void use(Block& block) {
    if (block.gathered) return;
    gather(block);
    block.stays = block.root || !in_region_;
    if (!block.stays) in_region_->push_back(&block);
  }

  /// The memory comes and goes beneath the tensors, so that those which autograd has saved stay the same objects.
  void gather(Block& block) const {
    if (std::exchange(block.gathered, true)) return;
    const at::Tensor fresh = block.slice.new_empty({block.layout.size()});
    block.whole.storage().set_data_ptr_noswap(fresh.storage().set_data_ptr({nullptr, fresh.device()}));
    block.whole.storage().set_nbytes(fresh.nbytes());
    mode_->all_gather(block);
  }

  static void release(Block& block) {
    block.whole.storage().set_data_ptr_noswap({nullptr, block.whole.device()});
    block.whole.storage().set_nbytes(0);
    block.gathered = block.stays = false;
  }

  void reduce_gathered(bool even_staying) {
    const at::NoGradGuard no_grad;
    for (Block& block : mode_->blocks) {
      if (!block.gathered || (block.stays && !even_staying)) continue;
      if (std::ranges::any_of(block.parameters.values(), &at::Tensor::requires_grad)) reduce(block);
      release(block);
    }
  }

  /// The weights have done their work, so their memory takes the gradients.
  void reduce(Block& block) {
    for (const auto& [name, parameter] : block.parameters) {
      const at::Tensor own = std::exchange(parameter.mutable_grad(), {});
      const at::Tensor place = block.layout.tensor_in(block.whole, name);
      own.defined() ? place.copy_(own.to_dense()) : place.zero_();
      if (own.defined()) used_.set(name, true);
    }
    const at::Tensor gradient = at::empty_like(block.slice);
    group_->reduce_scatter(gradient, block.whole);
    mode_->accumulate(block, gradient);
  }

  Loop* loop_;
  Fsdp* mode_;
  const Group* group_;
  Named<std::set<std::size_t>> users_;
  Model modules_;
  Named<Block*> by_name_;
  std::unordered_map<const c10::TensorImpl*, Block*> by_tensor_;
  Named<bool> used_;
  std::optional<std::vector<Block*>> in_region_;  ///< the blocks that it has gathered
  bool in_backward_ = false;
};

void install_block_traffic(Loop& loop, const std::shared_ptr<BlockTraffic>& traffic) {
  loop.wrap_model.then([traffic] { traffic->find_regions(); });
  loop.shard_model.then([traffic] { traffic->shard(); });
  loop.zero_gradients.then([traffic] { traffic->begin_step(); });
  loop.differentiate.wrap([traffic](const auto& differentiate, MicroBatch micro_batch) {
    micro_batch.model = &traffic->modules();
    return differentiate(micro_batch);
  });
  loop.compute.wrap(
      [traffic](const auto& compute, const std::function<void()>& work) { compute([&] { traffic->compute(work); }); });
  loop.overrides.region = [traffic, inner = loop.overrides.region](const at::Tensor& x, const Context::Region& work,
                                                                   Context& context) {
    return traffic->region([&] { return inner ? inner(x, work, context) : work(x, context); });
  };
  loop.backward_pass.wrap([traffic](const auto& backward_pass, const MicroBatch& micro_batch, const Pass& pass) {
    traffic->backward([&] { backward_pass(micro_batch, pass); }, micro_batch.last);
  });
  if (loop.config.scenario.after_update)
    loop.after_update.wrap([traffic](const auto& after_update) { traffic->with_all_gathered(after_update); });
}

void install_fsdp(Loop& loop) {
  install_ranks(loop);
  export_by_gathering(loop);
  const Group& group = group_along(loop.config, Axis::Shard);
  Fsdp& mode = loop.part<Fsdp>();
  mode.all_gather = [&](Fsdp::Block& block) { group.all_gather(block.whole, block.slice); };
  mode.accumulate = [](Fsdp::Block& block, const at::Tensor& gradient) {
    block.gradients = block.gradients.defined() ? block.gradients.add_(gradient) : gradient;
  };
  mode.all_reduce = [&config = loop.config](Fsdp::Block& block) {
    if (config.mesh.contains(Axis::Replicate)) group_along(config, Axis::Replicate).all_reduce(block.gradients);
  };

  const auto traffic = std::make_shared<BlockTraffic>(loop);
  install_block_traffic(loop, traffic);
  loop.gradient_norm.wrap(
      [&](const auto& norm, const Tensors& gradients) { return joint_norm(norm(gradients), group); });
  loop.place.wrap([traffic](const auto& place, Axis axis, const Key& key, const at::Tensor& own) {
    const FlatShards* layout = axis == Axis::Shard ? traffic->layout_of(key, own) : nullptr;
    return layout != nullptr ? layout->placement_of(key) : place(axis, key, own);
  });
  loop.load.wrap([traffic](const auto& load, const Tensors& whole) {
    Tensors own = whole;
    for (const auto& [text, tensor] : whole) {
      const Key key = Key::parse(text);
      if (const FlatShards* layout = traffic->layout_of(key, tensor)) own.set(text, layout->shard_of(key, tensor));
    }
    load(own);
  });
}

SkipReason needs_of_fsdp(const TrainingConfig& config) {
  if (config.has(Feature::Stages)) return "a stage has several passes under way, and a block is gathered for one";
  if (config.has(Feature::ReadsGradients)) return "the other mode reads whole gradients, which no rank has";
  return std::nullopt;
}

const bool kHasFsdp = add_mode({.name = "fsdp",
                                .reach = Reach::Step,
                                .features = {Feature::LaysOutWeights, Feature::ShardsWeights},
                                .needs = needs_of_fsdp,
                                .replicas = Replicas::Processes,
                                .axis = Axis::Shard,
                                .declare = declare_batch_norm_per_replica,
                                .install = install_fsdp});

}  // namespace
}  // namespace lockstep
