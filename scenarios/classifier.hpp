#pragma once

#include <torch/nn/functional/loss.h>

#include <lockstep/scenario.hpp>

namespace lockstep {

/// The training that VGG16 and ResNet-50 share. `Model` has `forward(images, context)`, which gives logits.
template <class Model>
Scenario<Model> classifier(std::function<std::shared_ptr<Model>()> model, Traits has) {
  has.images = true;
  has.regions = true;
  has.linear = true;
  return {
      .model = std::move(model),
      .batch =
          [](Draw& draw) {
            const Images images = draw.images();
            return Batch{{"image", (images.pixels.to(draw.dtype()) / 255 - 0.5) / 0.25}, {"label", images.labels}};
          },
      .loss =
          [](Model& network, const Batch& batch, Context& context) {
            const at::Tensor logits = network.forward(batch["image"], context);
            return Loss{at::cross_entropy_loss(logits, batch["label"], {}, at::Reduction::None), {{"logits", logits}}};
          },
      .recipe = {.optimizer = Sgd{.lr = 0.05, .momentum = 0.9, .weight_decay = 5e-4}},
      .has = has,
  };
}

}  // namespace lockstep
