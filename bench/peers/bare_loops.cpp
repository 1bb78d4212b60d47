#include "bench/peers/bare_loops.hpp"

#include <torch/torch.h>

#include "harness/train/feed.hpp"
#include "harness/train/model.hpp"
#include "scenarios/resnet.hpp"
#include "scenarios/vgg.hpp"

namespace lockstep {
namespace {

namespace nn = torch::nn;

std::function<const Batch&()> batches_in_turn(const Job& job) {
  Feed feed(job);
  std::vector<Batch> batches;
  for (std::int64_t step = 0; step < Feed::kStepsPerEpoch; ++step)
    batches.push_back(feed.batch(step, feed.samples(step, job.seed)));
  return [batches, next = std::size_t{0}]() mutable -> const Batch& { return batches[next++ % batches.size()]; };
}

Stepper bare_ensemble(const Job& job) {
  nn::ModuleList members;
  std::vector<nn::Linear> layers;
  for (std::int64_t member = 0; member < job.members; ++member) members->push_back(layers.emplace_back(2, 1));
  members->to(job.device);
  const auto optimizer = std::make_shared<torch::optim::Adam>(members->parameters(), 0.05);
  return [layers, optimizer, next = batches_in_turn(job)]() mutable {
    const at::Tensor& x = next()["x"];
    optimizer->zero_grad();
    std::vector<at::Tensor> losses;
    for (nn::Linear& layer : layers) losses.push_back(layer(x).sigmoid().mean());
    at::stack(losses).sum().backward();
    optimizer->step();
  };
}

Stepper bare_classifier(const Job& job, const std::shared_ptr<nn::Module>& model,
                        std::function<at::Tensor(const at::Tensor&)> forward) {
  const auto optimizer = std::make_shared<torch::optim::SGD>(
      model->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(5e-4));
  return [model, optimizer, forward = std::move(forward), next = batches_in_turn(job)] {
    const Batch& batch = next();
    optimizer->zero_grad();
    at::cross_entropy_loss(forward(batch["image"]), batch["label"]).backward();
    optimizer->step();
  };
}

/// The scenario's layers, with LibTorch's own dropout.
Stepper bare_vgg(const Job& job) {
  const std::shared_ptr<nn::Module> model = Model::build(job, job.device, job.seed).members.front();
  nn::SequentialImpl* features = model->named_children()["features"]->as<nn::Sequential>();
  std::vector<nn::LinearImpl*> dense;
  for (const auto& layer : model->named_children()["classifier"]->children()) dense.push_back(layer->as<nn::Linear>());
  const std::int64_t side = job.size == Size::Full ? kPublishedVgg.pooled : 1;
  return bare_classifier(job, model, [=](const at::Tensor& images) {
    at::Tensor x = features->forward(images).expand({-1, -1, side, side}).flatten(1);
    for (const int layer : {0, 1}) x = at::dropout(dense[layer]->forward(x).relu(), 0.5, /*train=*/true);
    return dense[2]->forward(x);
  });
}

Stepper bare_resnet(const Job& job) {
  const auto model = std::dynamic_pointer_cast<ResNet50>(Model::build(job, job.device, job.seed).members.front());
  // It draws no noise, and with no mode its Context only passes each call on.
  return bare_classifier(job, model,
                         [model, context = Context({}, /*training=*/true)](const at::Tensor& images) mutable {
                           return model->forward(images, context);
                         });
}

}  // namespace

Stepper bare_loop(const std::string& scenario, const Job& job) {
  if (scenario == "ensemble") return bare_ensemble(job);
  return scenario == "vgg16" ? bare_vgg(job) : bare_resnet(job);
}

}  // namespace lockstep
