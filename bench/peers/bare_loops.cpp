#include "bench/peers/bare_loops.hpp"

#include <torch/torch.h>

#include "harness/torch/train/data_loader.hpp"
#include "harness/torch/train/model.hpp"
#include "scenarios/resnet.hpp"
#include "scenarios/vgg.hpp"

namespace lockstep {
namespace {

namespace nn = torch::nn;

std::function<const Batch&()> batches_in_turn(const TrainingConfig& config) {
  DataLoader loader(config);
  std::vector<Batch> batches;
  for (std::int64_t step = 0; step < DataLoader::kStepsPerEpoch; ++step)
    batches.push_back(loader.batch(step, loader.samples(step, config.seed)));
  return [batches, next = std::size_t{0}]() mutable -> const Batch& { return batches[next++ % batches.size()]; };
}

Stepper bare_ensemble(const TrainingConfig& config) {
  nn::ModuleList members;
  std::vector<nn::Linear> layers;
  for (std::int64_t member = 0; member < config.members; ++member) members->push_back(layers.emplace_back(2, 1));
  members->to(config.device);
  const auto optimizer = std::make_shared<torch::optim::Adam>(members->parameters(), 0.05);
  return [layers, optimizer, next = batches_in_turn(config)]() mutable {
    const at::Tensor& x = next()["x"];
    optimizer->zero_grad();
    std::vector<at::Tensor> losses;
    for (nn::Linear& layer : layers) losses.push_back(layer(x).sigmoid().mean());
    at::stack(losses).sum().backward();
    optimizer->step();
  };
}

Stepper bare_classifier(const TrainingConfig& config, const std::shared_ptr<nn::Module>& model,
                        std::function<at::Tensor(const at::Tensor&)> forward) {
  const auto optimizer = std::make_shared<torch::optim::SGD>(
      model->parameters(), torch::optim::SGDOptions(0.05).momentum(0.9).weight_decay(5e-4));
  return [model, optimizer, forward = std::move(forward), next = batches_in_turn(config)] {
    const Batch& batch = next();
    optimizer->zero_grad();
    at::cross_entropy_loss(forward(batch["image"]), batch["label"]).backward();
    optimizer->step();
  };
}

/// The scenario's layers, with LibTorch's own dropout.
Stepper bare_vgg(const TrainingConfig& config) {
  const std::shared_ptr<nn::Module> model = Model::build(config, config.device, config.seed).members.front();
  nn::SequentialImpl* features = model->named_children()["features"]->as<nn::Sequential>();
  std::vector<nn::LinearImpl*> dense;
  for (const auto& layer : model->named_children()["classifier"]->children()) dense.push_back(layer->as<nn::Linear>());
  const std::int64_t side = config.size == Size::Full ? kPublishedVgg.pooled : 1;
  return bare_classifier(config, model, [=](const at::Tensor& images) {
    at::Tensor x = features->forward(images).expand({-1, -1, side, side}).flatten(1);
    for (const int layer : {0, 1}) x = at::dropout(dense[layer]->forward(x).relu(), 0.5, /*train=*/true);
    return dense[2]->forward(x);
  });
}

Stepper bare_resnet(const TrainingConfig& config) {
  const auto model =
      std::dynamic_pointer_cast<ResNet50>(Model::build(config, config.device, config.seed).members.front());
  // It draws no noise, and with no mode its Context only passes each call on.
  return bare_classifier(config, model,
                         [model, context = Context({}, /*training=*/true)](const at::Tensor& images) mutable {
                           return model->forward(images, context);
                         });
}

}  // namespace

Stepper bare_loop(const std::string& scenario, const TrainingConfig& config) {
  if (scenario == "ensemble") return bare_ensemble(config);
  return scenario == "vgg16" ? bare_vgg(config) : bare_resnet(config);
}

}  // namespace lockstep
