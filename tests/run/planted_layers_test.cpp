// Errors that exist only in the working format, in a random layer, pass and step. LOCKSTEP_TRIES sets how many,
// and LOCKSTEP_DAY which seventh of those.

#include <ATen/Version.h>
#include <gtest/gtest.h>
#include <torch/autograd.h>
#include <torch/csrc/autograd/graph_task.h>

#include <random>
#include <regex>

#include "harness/core/engine/layers.hpp"
#include "harness/torch/train/interceptor.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "tests/run/checks.hpp"

namespace lockstep {
namespace {

struct LayerPlant {
  std::int64_t step = 0;
  bool backward = false;
  bool scale = false;  ///< or else a random direction
  double size = 0;
  std::uint64_t seed = 0;
  std::string layer;

  [[nodiscard]] at::Tensor spoil(const at::Tensor& right) const {
    const at::Tensor values = right.detach().to(at::kDouble);
    const at::Tensor direction =
        scale ? values : at::randn(values.sizes(), at::detail::createCPUGenerator(seed), at::kDouble);
    return (right.to(at::kDouble) + direction * (size * values.norm() / direction.norm()).nan_to_num(0))
        .to(right.dtype());
  }
};

struct SpoilsGradient : torch::autograd::Function<SpoilsGradient> {
  static inline const LayerPlant* plant = nullptr;

  static at::Tensor forward(torch::autograd::AutogradContext*, const at::Tensor& x) { return x.clone(); }
  static torch::autograd::variable_list backward(torch::autograd::AutogradContext*,
                                                 const torch::autograd::variable_list& incoming) {
    return {plant->spoil(incoming[0])};
  }
};

/// Lets `change` see the result of each dense layer, convolution, norm or embedding, with the name of its module.
Interceptor::Handler on_layers(const Loop& loop,
                               std::function<at::Tensor(const std::string&, const at::Tensor&)> change) {
  return [&loop, change = std::move(change)](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    static const std::regex kLayers("aten::(conv2d|batch_norm|layer_norm|linear|addmm|matmul|embedding)");
    std::string layer;
    if (torch::autograd::get_current_graph_task_id() < 0 && std::regex_match(op.schema().name(), kLayers)) {
      for_each_tensor(torch::jit::last(stack, op.schema().arguments().size()), [&](const at::Tensor& given) {
        for (const auto& [name, parameter] : loop.model.parameters) {
          if (parameter.is_alias_of(given)) layer = name.substr(0, name.rfind('.'));
        }
      });
    }
    op.callBoxed(stack);
    // The flow's spectral norm applies a layer to a single vector too.
    if (!layer.empty() && stack.back().toTensor().size(0) > 1) stack.back() = change(layer, stack.back().toTensor());
  };
}

void inject(Loop& loop, const LayerPlant& plant) {
  const auto change = [&loop, &plant](const std::string& layer, const at::Tensor& result) {
    if (layer != plant.layer || loop.index != plant.step || loop.config.storage == Precision::Float64) return result;
    SpoilsGradient::plant = &plant;
    return plant.backward ? SpoilsGradient::apply(result) : plant.spoil(result);
  };
  // A wrong result comes from within the operator, and a wrong gradient from the code after it.
  if (plant.backward) {
    loop.overrides.loss = [&loop, change](torch::nn::Module& model, const Batch& batch, Context& context) {
      const Interceptor spoil(on_layers(loop, change));
      return loop.config.scenario.loss(model, batch, context);
    };
  } else {
    loop.compute.wrap([&loop, change](const auto& compute, const std::function<void()>& work) {
      const Interceptor spoil(on_layers(loop, change));
      compute(work);
    });
  }
}

std::vector<std::string> layers_of(const TrainingConfig& config) {
  std::set<std::string> layers;
  Loop loop(config);
  loop.start();
  const Interceptor note(on_layers(loop, [&](const std::string& layer, const at::Tensor& result) {
    layers.insert(layer);
    return result;
  }));
  loop.step();
  return {layers.begin(), layers.end()};
}

/// The check of the layers alone, which is most of a second for a deep model.
Judgement judge_layers(const TrainingConfig& config, const LayerPlant& plant, std::int64_t steps) {
  const Fault fault{.inject = [&](Loop& loop) { inject(loop, plant); }};
  const Case chosen{.fault = &fault};
  LiveSource source(
      config, [&](const TrainingConfig& variant) { return chosen.candidate(variant); }, [](const std::string&) {});
  CheckContext context{.reference = &source, .candidate = &source, .setup = config.setup(), .steps = steps};
  return check_layers(context, layer_runs(context.setup.formats, config.storage).value(), config.arithmetic);
}

std::string place_of(std::int64_t step, bool backward, const std::string& layer) {
  return fmt::format("step {}, {} pass of {}", step, backward ? "backward" : "forward", layer);
}

std::string found_by(const Judgement& check) {
  if (!check.finding || !check.finding->location) return check.finding ? "no layer" : "nothing";
  return place_of(check.finding->step, check.finding->location->backward, check.finding->location->layer);
}

class PlantedInALayer : public testing::TestWithParam<std::string> {
 protected:
  LayerPlant somewhere(const std::vector<std::string>& layers, std::int64_t steps) {
    return {.step = static_cast<std::int64_t>(random_() % steps),
            .backward = random_() % 2 == 0,
            .seed = random_(),
            .layer = layers[random_() % layers.size()]};
  }

 private:
  std::mt19937_64 random_{GetParam().size()};
};

TEST_P(PlantedInALayer, IsCaughtAndLocated) {
  const char* given = std::getenv("LOCKSTEP_TRIES");
  const int tries = given != nullptr ? std::stoi(given) : 2;
  const bool narrow = GetParam().ends_with("amp-bf16");
  const double more = GetParam().starts_with("flow") ? 3 : 1;
  const std::vector<std::string> layers = layers_of(Case::make(GetParam()).config);
  const char* day = given != nullptr ? std::getenv("LOCKSTEP_DAY") : nullptr;
  int tried = 0;
  int missed = 0;
  for (int seed = 0; seed < tries; ++seed) {
    LayerPlant plant = somewhere(layers, kDefaultSteps);
    if (day != nullptr && seed % 7 != std::stoi(day)) continue;
    ++tried;
    plant.scale = seed % 2 == 0;
    plant.size = more * (narrow ? 0.05 : 1e-3) / (plant.scale ? 10 : 1);
    const std::string due = place_of(plant.step, plant.backward, plant.layer);
    const std::string found =
        found_by(judge_layers(Case::make(GetParam(), {.seed = seed}).config, plant, plant.step + 1));
    if (found == due) continue;
    ++missed;
    fmt::print("seed {}: {} in {}, at {}; found: {}\n", seed, plant.size, plant.scale ? "scale" : "direction", due,
               found);
  }
  fmt::print("{}: {} of {} caught and located\n", GetParam(), tried - missed, tried);
  EXPECT_LE(missed, tries / 100);
}

TEST_P(PlantedInALayer, AnErrorOfTheStatedResolutionIsCaught) {
  constexpr std::int64_t kSteps = 2;
  const TrainingConfig config = Case::make(GetParam()).config;
  const Judgement correct = judge_layers(config, {}, kSteps);
  ASSERT_EQ(found_by(correct), "nothing");
  const bool narrow = config.arithmetic == Precision::BFloat16;
  // Without AVX-512, LibTorch sums a convolution's weight gradient over the batch in bfloat16, with 3.5 times the
  // error.
  const bool rough = at::get_cpu_capability() != "AVX512" && std::regex_search(GetParam(), std::regex("^(vgg|resnet)"));
  const double in_16_bits = rough ? 0.04 : 0.03;
  std::vector<double> all;
  for (const auto& item : correct.sharpness) all.push_back(item.second.resolution());
  std::ranges::sort(all);
  EXPECT_LE(all.at(all.size() * 9 / 10), !narrow ? 1e-4 : GetParam().starts_with("flow") ? 0.1 : in_16_bits);

  LayerPlant plant = somewhere(layers_of(config), kSteps);
  plant.size = 0;
  for (const auto& [key, sharpness] : correct.sharpness) {
    if (key.starts_with("cut/" + plant.layer + ".")) plant.size = std::max(plant.size, sharpness.resolution());
  }
  EXPECT_EQ(found_by(judge_layers(config, plant, kSteps)), place_of(plant.step, plant.backward, plant.layer));
}

INSTANTIATE_TEST_SUITE_P(EveryScenario, PlantedInALayer,
                         testing::Values("ensemble/amp-bf16", "vgg16/amp-bf16", "vgg16-bn/amp-bf16",
                                         "resnet50/amp-bf16", "transformer/amp-bf16", "flow/amp-bf16",
                                         "ensemble/fused-optimizer", "vgg16/channels-last", "vgg16-bn/channels-last",
                                         "resnet50/channels-last", "transformer/fused-attention", "flow/channels-last"),
                         [](const auto& name) { return std::regex_replace(name.param, std::regex("\\W"), "_"); });

}  // namespace
}  // namespace lockstep
