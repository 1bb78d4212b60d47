#include "modes/ranks.hpp"

#include <torch/autograd.h>

#include "harness/torch/distributed/gather.hpp"
#include "modes/saved_capsule.hpp"

namespace lockstep {
namespace {

struct OnRanks {
  bool installed = false;
  std::int64_t rows = 0;  ///< of the step's whole batch
};

/// Where this rank's rows are among those of all.
struct Rows {
  const Group* group;
  std::int64_t first;
  std::int64_t count;
  std::int64_t all;

  static Rows of(const at::Tensor& own, const Group& group) {
    const at::Tensor counts = at::zeros({group.size()}, at::kLong);
    counts[group.rank()] = own.size(0);
    group.all_reduce(counts);
    return {&group, counts.slice(0, 0, group.rank()).sum().item<std::int64_t>(), own.size(0),
            counts.sum().item<std::int64_t>()};
  }
};

/// As a sum of the rows in their places among zeros, which allows for unequal shards.
struct AllGather : torch::autograd::Function<AllGather> {
  static at::Tensor forward(torch::autograd::AutogradContext* node, const at::Tensor& own, const Group* group) {
    const Rows rows = Rows::of(own, *group);
    SavedCapsule<Rows>::leave(node, rows);
    std::vector<std::int64_t> shape = own.sizes().vec();
    shape.front() = rows.all;
    at::Tensor whole = own.new_zeros(shape);
    whole.narrow(0, rows.first, rows.count).copy_(own);
    group->all_reduce(whole);
    return whole;
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* node,
                                                 const torch::autograd::variable_list& incoming) {
    const Rows& rows = SavedCapsule<Rows>::of(node);
    const at::Tensor sum = incoming[0].clone(at::MemoryFormat::Contiguous);
    rows.group->all_reduce(sum);
    return {sum.narrow(0, rows.first, rows.count), {}};
  }
};

void split_the_batch(Loop& loop) {
  const Group& group = data_group(loop.config);
  OnRanks& mode = loop.part<OnRanks>();
  loop.draw.wrap([&](const auto& draw, const at::Tensor& samples) {
    mode.rows = samples.size(0);
    loop.overrides.first_row =
        (group.rank() * (mode.rows / group.size())) + std::min<std::int64_t>(group.rank(), mode.rows % group.size());
    // A vector's lanes and its scalar tail round differently, so a check makes each sample within the whole batch.
    if (loop.config.timed && loop.config.scenario.carried.empty())
      return draw(samples.tensor_split(group.size())[group.rank()]);
    return split(draw(samples), group.size())[group.rank()];
  });
  const auto summed = [&group](const at::Tensor& own) {
    at::Tensor sum = own.clone();
    group.all_reduce(sum);
    return sum;
  };
  loop.weigh.wrap([&, summed](const auto& weigh, const Batch& shard) {
    if (!loop.config.scenario.weight) return static_cast<double>(mode.rows);
    return summed(at::full({1}, weigh(shard), at::kDouble)).template item<double>();
  });
  loop.whole_loss = summed;
  loop.overrides.all_gather = [&group](const at::Tensor& own) { return AllGather::apply(own, &group); };
  loop.carry.wrap([&loop](const auto& carry, const Tensors& rows) { carry(rows.map(loop.overrides.all_gather)); });
  loop.between_steps.then([&] { group.broadcast(loop.model.buffers.values()); });
}

}  // namespace

const Group& group_along(const TrainingConfig& config, Axis axis) { return config.group->along(config.mesh, axis); }

const Group& data_group(const TrainingConfig& config) {
  if (config.shards() == config.replicas) return *config.group;
  return group_along(config, config.mesh.contains(Axis::Shard) ? Axis::Shard : Axis::Replicate);
}

void install_ranks(Loop& loop) {
  if (std::exchange(loop.part<OnRanks>().installed, true)) return;
  const TrainingConfig& config = loop.config;
  loop.wrap_model.then([&] { config.group->broadcast(loop.model.saved().values()); });
  loop.unshard = [&](const Tensors& record) {
    Tensors parts;
    for (const auto& item : record) {
      const auto splits = [&](const auto& along) {
        return loop.placement_of(along.first, item.first, item.second).kind != Placement::Kind::Replicated;
      };
      if (std::ranges::any_of(config.mesh, splits)) parts.set(item.first, item.second);
    }
    Tensors whole = record;
    whole.merge(config.group->broadcast(Message{.tensors = gather(*config.group, config.mesh, parts, loop)}).tensors);
    return whole;
  };
  if (config.mesh.contains(Axis::Shard) || config.mesh.contains(Axis::Replicate)) split_the_batch(loop);
}

void export_by_gathering(Loop& loop) {
  loop.exported = [&loop] {
    Tensors own;
    own.merge(loop.model.parameters, "param/");
    own.merge(loop.model.buffers, "buffer/");
    const Tensors whole = loop.unshard(own);
    Model gathered = loop.make_model(loop.config.device);
    assign(gathered.parameters, whole.under("param/"));
    assign(gathered.buffers, whole.under("buffer/"));
    return gathered;
  };
}

at::Tensor joint_norm(const at::Tensor& own, const Group& group) {
  const at::Tensor squares = own.square();
  group.all_reduce(squares);
  return squares.sqrt();
}

}  // namespace lockstep
