// The `channels-last` mode: images and convolution weights keep their channels next to each other in memory.

#include "harness/train/registry.hpp"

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
  loop.forward.wrap([](const auto& forward, Piece piece) {
    piece.batch = piece.batch.map(channels_last);
    return forward(piece);
  });
}

Objection needs_of_channels_last(const Job& job) {
  if (!job.scenario.has.images) return "it takes no images (has.images)";
  if (job.uses("vmap") || job.uses("sharded-optimizer")) return "the other mode lays the weights out anew";
  return std::nullopt;
}

const bool kHasChannelsLast =
    add_mode({.name = "channels-last", .needs = needs_of_channels_last, .install = install_channels_last});

}  // namespace
}  // namespace lockstep
