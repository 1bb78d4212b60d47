// The `channels-last` mode: images and convolution weights keep their channels next to each other in memory.

#include "harness/torch/train/registry.hpp"

namespace lockstep {
namespace {

at::Tensor channels_last(const at::Tensor& tensor) {
  return tensor.dim() == 4 ? tensor.contiguous(at::MemoryFormat::ChannelsLast) : tensor;
}

void install_channels_last(Loop& loop) {
  loop.make_model.wrap([](const auto& make_model, at::Device device) {
    Model model = make_model(device);
    for (const auto& [name, parameter] : model.parameters) parameter.set_data(channels_last(parameter.detach()));
    return model;
  });
  loop.forward.wrap([](const auto& forward, MicroBatch micro_batch) {
    micro_batch.batch = micro_batch.batch.map(channels_last);
    return forward(micro_batch);
  });
}

SkipReason needs_of_channels_last(const TrainingConfig& config) {
  if (!config.scenario.has.images) return "it takes no images (has.images)";
  if (config.has(Feature::LaysOutWeights)) return "the other mode lays the weights out anew";
  return std::nullopt;
}

const bool kHasChannelsLast =
    add_mode({.name = "channels-last", .needs = needs_of_channels_last, .install = install_channels_last});

}  // namespace
}  // namespace lockstep
