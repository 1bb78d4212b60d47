#pragma once

#include <torch/torch.h>

#include <lockstep/lockstep.hpp>

#include "tests/run/checks.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {

inline const at::Device kFirstGpu(at::kCUDA, 0);
inline const at::Device kSecondGpu(at::kCUDA, 1);

inline TrainingConfig config_on_gpu(const std::string& name) { return Case::make(name, {.device = "cuda"}).config; }

/// A dense layer that starts from zero, and whose result goes through `last`.
inline TrainingConfig small_config_on_gpu(const std::string& mode,
                                          const std::function<at::Tensor(const at::Tensor&)>& last = at::tanh) {
  TrainingConfig config = config_on_gpu("canary-clamp/" + mode);
  config.scenario = detail::erase(Scenario<torch::nn::LinearImpl>{
      .model =
          [] {
            auto layer = std::make_shared<torch::nn::LinearImpl>(8, 8);
            for (const at::Tensor& parameter : layer->parameters()) parameter.detach().zero_();
            return layer;
          },
      .batch = [](Draw& draw) { return Batch{{"x", draw.normal({8})}}; },
      .loss = [last](torch::nn::LinearImpl& layer, const Batch& batch,
                     Context&) { return Loss{(last(layer.forward(batch["x"])) - batch["x"]).square().sum(1)}; }});
  return config;
}

/// The message of what `work` throws, or "nothing".
inline std::string refusal_of(const std::function<void()>& work) {
  try {
    work();
  } catch (const std::exception& error) {
    return message_of(error);
  }
  return "nothing";
}

}  // namespace lockstep
