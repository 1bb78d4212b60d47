// Ordinary trainings that need more than a model, a loss for each sample and Sgd or Adam.
#include <torch/script.h>

#include <lockstep/gtest.hpp>
#include <lockstep/lockstep.hpp>
#include <regex>

namespace lockstep {
namespace {

namespace nn = torch::nn;
namespace optim = torch::optim;
using Own = Scenario<nn::Module>;

struct Parts : nn::Module {
  nn::Linear first = register_module("first", nn::Linear(8, 16));
  nn::Linear last = register_module("last", nn::Linear(16, 8));
  at::Tensor gain = register_parameter("gain", at::ones({}));

  at::Tensor forward(const at::Tensor& x, Context& context) {
    return gain * last(context.region(x, [this](const at::Tensor& input, Context&) { return first(input).tanh(); }));
  }
};

Batch normal_inputs(Draw& draw) { return {{"x", draw.normal({8})}}; }
at::Tensor error_of(const at::Tensor& y, const Batch& batch) { return (y - batch["x"].sin()).square().mean(1); }

template <class Model>
Own training_of(const std::function<Loss(Model&, const Batch&, Context&)>& loss,
                const Recipe& recipe = {.optimizer = Adam{}}) {
  return detail::erase(Scenario<Model>{
      .model = [] { return std::make_shared<Model>(); }, .batch = normal_inputs, .loss = loss, .recipe = recipe});
}

/// `finish` makes the loss of the model's result.
Own regression(const std::function<at::Tensor(const at::Tensor&, const Batch&, Context&)>& finish = nullptr,
               const Recipe& recipe = {.optimizer = Adam{}}) {
  Own own = training_of<Parts>(
      [finish](Parts& model, const Batch& batch, Context& context) {
        const at::Tensor y = model.forward(batch["x"], context);
        return Loss{finish ? finish(y, batch, context) : error_of(y, batch)};
      },
      recipe);
  own.has.regions = true;
  return own;
}

template <class Algorithm, class Options>
Own with_optimizer(const Options& options) {
  return regression(
      nullptr,
      {.schedule = [](std::int64_t step) { return 1.0 / static_cast<double>(1 + step); },
       .make_optimizer = [options](const Tensors& all) { return std::make_shared<Algorithm>(all.values(), options); }});
}

/// Sign descent with momentum, whose state is in a member of its own.
class Signum : public optim::Optimizer {
 public:
  explicit Signum(const std::vector<at::Tensor>& parameters, bool saves)
      : Optimizer(parameters, std::make_unique<optim::SGDOptions>(0.01)), saves_(saves) {
    for (const at::Tensor& parameter : parameters) momenta_.push_back(at::zeros_like(parameter));
  }
  at::Tensor step(LossClosure /*closure*/) override {
    for (std::size_t place = 0; const at::Tensor& parameter : param_groups().front().params())
      parameter.sub_(momenta_[place++].lerp_(parameter.grad(), 0.1).sign(), param_groups().front().options().get_lr());
    return {};
  }
  void save(torch::serialize::OutputArchive& archive) const override {
    if (saves_) archive.write("momenta", c10::IValue(momenta_));
  }
  void load(torch::serialize::InputArchive& archive) override {
    c10::IValue momenta;
    archive.read("momenta", momenta);
    momenta_ = momenta.toTensorVector();
  }

 private:
  bool saves_;
  std::vector<at::Tensor> momenta_;
};

/// Weight decay only for matrices, which the factory tells by their shapes.
std::shared_ptr<optim::Optimizer> grouped_adamw(const Tensors& parameters) {
  std::array<std::vector<at::Tensor>, 2> groups;
  for (const auto& [name, parameter] : parameters) groups.at(parameter.dim() == 2 ? 0 : 1).push_back(parameter);
  const auto decayed = [](double decay) {
    return std::make_unique<optim::AdamWOptions>(optim::AdamWOptions().weight_decay(decay).amsgrad(true));
  };
  return std::make_shared<optim::AdamW>(
      std::vector<optim::OptimizerParamGroup>{{groups[0], decayed(0.5)}, {groups[1], decayed(0)}});
}

at::Tensor contrastive(const at::Tensor& y, const Batch& batch, Context& context) {
  const at::Tensor scores = batch["x"].mm(context.all_gather(y).t());
  return at::cross_entropy_loss(scores, at::arange(y.size(0), batch["sample"].options()) + context.first_row());
}

struct Recurrent : nn::Module {
  nn::LSTM lstm = register_module("lstm", nn::LSTM(nn::LSTMOptions(2, 8).num_layers(2).dropout(0.3)));
  at::Tensor hidden = register_buffer("hidden", at::zeros({2, 24, 8}));
  at::Tensor cell = register_buffer("cell", at::zeros({2, 24, 8}));
  at::Tensor unregistered;
};

Own recurrent() {
  Own own = training_of<Recurrent>([](Recurrent& model, const Batch& batch, Context&) {
    const auto [y, state] =
        model.lstm(batch["x"].view({-1, 4, 2}).transpose(0, 1), std::tuple{model.hidden.clone(), model.cell.clone()});
    model.hidden.copy_(std::get<0>(state).detach());
    model.cell.copy_(std::get<1>(state).detach());
    return Loss{error_of(y[-1], batch)};
  });
  own.carried = {{"hidden", 1}, {"cell", 1}};
  return own;
}

Own with_a_spare_parameter() {
  Own own = regression();
  own.model = [make = own.model] {
    auto model = make();
    model->register_parameter("spare", at::ones({2}));
    return model;
  };
  return own;
}

struct Growing : nn::Module {
  at::Tensor points = register_parameter("points", at::randn({4, 8}));
};

Own growing(std::int64_t most) {
  Own own = training_of<Growing>(
      [](Growing& model, const Batch& batch, Context&) {
        return Loss{error_of(batch["x"].mm(model.points.t()).softmax(1).mm(model.points), batch)};
      },
      {.optimizer = Adam{}, .ema_decay = 0.9});
  own.after_update = [most](nn::Module& model) {
    const at::Tensor& points = model.as<Growing>()->points;
    if (points.size(0) < most) points.set_data(at::cat({points, 0.5 * points.slice(0, 0, 1)}));
  };
  return own;
}

struct Lookup : nn::Module {
  nn::Embedding table = register_module("table", nn::Embedding(nn::EmbeddingOptions(40, 8).sparse(true)));
  nn::Linear head = register_module("head", nn::Linear(8, 8));
};

Own sparse(Recipe recipe) {
  recipe.clip_norm = 0.1;
  Own own = training_of<Lookup>(
      [](Lookup& model, const Batch& batch, Context&) {
        return Loss{error_of(model.head(model.table(batch["words"]).sum(1)), batch)};
      },
      recipe);
  own.batch = [](Draw& draw) { return Batch{{"x", draw.normal({8})}, {"words", draw.integers(40, {3})}}; };
  return own;
}

at::Tensor with_every_draw(const at::Tensor& y, const Batch& batch, Context&) {
  const auto blank = [&] { return at::empty_like(batch["x"]); };
  const at::Tensor rate = blank().fill_(2);
  const at::Tensor heads = y.view({-1, 1, 4, 2});
  const std::vector<at::Tensor> terms{blank().uniform_(0.8, 1),
                                      blank().normal_(),
                                      at::normal(rate, 0.1),
                                      at::bernoulli(rate / 4),
                                      blank().bernoulli_(0.3),
                                      at::randint(3, y.sizes(), rate.options()),
                                      at::randint_like(rate, 3),
                                      batch["x"].softmax(1).multinomial(8, true),
                                      blank().exponential_(),
                                      blank().log_normal_(0, 0.1),
                                      blank().geometric_(0.5),
                                      blank().cauchy_().tanh(),
                                      blank().random_(4),
                                      at::poisson(rate),
                                      at::_standard_gamma(rate),
                                      at::alpha_dropout(y, 0.2, true),
                                      at::rrelu(y, 0.1, 0.3, true),
                                      y.index_select(1, at::randperm(8, batch["sample"].options())),
                                      at::scaled_dot_product_attention(heads, heads, heads, {}, 0.3).flatten(1)};
  at::Tensor sum = y;
  for (const at::Tensor& term : terms) sum = sum + 0.1 * term;
  return error_of(sum, batch);
}

Own scripted() {
  const auto make = [] {
    torch::jit::Module module("Net");
    module.register_attribute("training", c10::BoolType::get(), true);
    module.register_parameter("weight", at::randn({8, 8}).requires_grad_(), /*is_buffer=*/false);
    module.register_buffer("running_mean", at::zeros({8}));
    module.register_buffer("running_var", at::ones({8}));
    module.define(R"(
def forward(self, x):
    y = torch.batch_norm(x.mm(self.weight), None, None, self.running_mean, self.running_var, self.training, 0.1, 1e-5, True)
    return torch.dropout(torch.tanh(y), 0.2, self.training)
)");
    return std::make_shared<Scripted>(module);
  };
  return detail::erase(
      Scenario<Scripted>{.model = make,
                         .batch = normal_inputs,
                         .loss = [](Scripted& model, const Batch& batch,
                                    Context&) { return Loss{error_of(model.forward({batch["x"]}).toTensor(), batch)}; },
                         .has = {.batch_norm = true}});
}

Own changed(Own own, const std::function<void(Own&)>& change) {
  change(own);
  return own;
}

/// Ranks are this program started again, so the scenarios are there from its start.
const bool kHasRealTrainings = [] {
  const Named<std::function<Own()>> all{
      {"rmsprop",
       [] { return with_optimizer<optim::RMSprop>(optim::RMSpropOptions(1e-2).momentum(0.5).centered(true)); }},
      {"adagrad",
       [] { return with_optimizer<optim::Adagrad>(optim::AdagradOptions(0.1).initial_accumulator_value(0.1)); }},
      {"lbfgs",
       [] { return with_optimizer<optim::LBFGS>(optim::LBFGSOptions(1).max_iter(3).line_search_fn("strong_wolfe")); }},
      {"signum", [] { return with_optimizer<Signum>(true); }},
      {"unsaved", [] { return with_optimizer<Signum>(false); }},
      {"grouped", [] { return regression(nullptr, {.make_optimizer = grouped_adamw}); }},
      {"turns",
       [] {
         return regression(nullptr, {.clip_norm = 0.1,
                                     .turns = {{.trains = {"first.", "gain"}, .optimizer = Adam{}, .steps = 2},
                                               {.trains = {"last.", "gain"}, .optimizer = Adam{.beta1 = 0.5}}}});
       }},
      {"scalar", [] { return regression([](auto& y, auto& batch, auto&) { return error_of(y, batch).mean(); }); }},
      {"summed", [] { return regression([](auto& y, auto& batch, auto&) { return error_of(y, batch).sum(); }); }},
      {"mean_term",
       [] {
         return regression([](auto& y, auto& batch, auto&) { return error_of(y, batch) + 0.01 * y.square().mean(); });
       }},
      {"contrastive", [] { return regression(contrastive); }},
      {"ungathered",
       [] {
         return regression([](auto& y, auto& batch, auto&) { return -batch["x"].mm(y.t()).log_softmax(1).diagonal(); });
       }},
      {"float_labels",
       [] {
         return changed(
             regression([](auto& y, auto& batch, auto&) { return at::binary_cross_entropy(y.sigmoid(), batch["x"]); }),
             [](Own& own) { own.batch = [](Draw& draw) { return Batch{{"x", draw.normal({8}).clamp(0, 1)}}; }; });
       }},
      {"powers",
       [] {
         return changed(regression(), [](Own& own) {
           own.batch = [](Draw& draw) { return Batch{{"x", draw.normal({1}).pow(4).expand({-1, 8})}}; };
         });
       }},
      {"draws", [] { return regression(with_every_draw); }},
      {"one", [] { return changed(regression(), [](Own& own) { own.defaults.batch = 1; }); }},
      {"projected",
       [] {
         return changed(regression(), [](Own& own) {
           own.after_update = [](nn::Module& model) { model.as<Parts>()->first->weight.renorm_(2, 0, 0.3); };
         });
       }},
      {"residual",
       [] {
         return changed(training_of<Parts>([](Parts& model, const Batch& batch, Context& context) {
                          const at::Tensor x = model.gain * batch["x"];
                          return Loss{error_of(
                              x + model.last(context.region(
                                      x, [&model](const at::Tensor& input, Context&) { return model.first(input); })),
                              batch)};
                        }),
                        [](Own& own) { own.has.regions = true; });
       }},
      {"recurrent", recurrent},
      {"unregistered",
       [] {
         return training_of<Recurrent>([](Recurrent& model, const Batch& batch, Context&) {
           const at::Tensor y = std::get<0>(model.lstm(batch["x"].view({-1, 4, 2}).transpose(0, 1)))[-1];
           model.unregistered = y.detach().mean() + (model.unregistered.defined() ? model.unregistered : at::zeros({}));
           return Loss{error_of(y + model.unregistered, batch)};
         });
       }},
      {"growing", [] { return growing(7); }},
      {"ever_growing", [] { return growing(1000); }},
      {"sparse", [] { return sparse({.optimizer = Sgd{.lr = 0.1, .momentum = 0.9}}); }},
      {"sparse_adagrad",
       [] {
         return sparse({.make_optimizer = [](const Tensors& all) {
           return std::make_shared<optim::Adagrad>(all.values(), 0.1);
         }});
       }},
      {"scripted", scripted},
      {"spare", with_a_spare_parameter},
      {"quantiles",
       [] {
         return regression([](auto& y, auto& batch, auto&) {
           return error_of(y, batch) + at::special_ndtri(y.sigmoid()).square().mean(1);
         });
       }},
  };
  for (const auto& [name, make] : all) detail::add_scenario(name, [make](Size) { return make(); });
  return true;
}();

std::string in_one_line(const Outcome& outcome) { return std::regex_replace(outcome.message, std::regex("\\s+"), " "); }

class RealTraining : public testing::TestWithParam<std::pair<const char*, std::vector<const char*>>> {};

TEST_P(RealTraining, Passes) {
  for (const char* mode : GetParam().second) EXPECT_THAT(check(std::string(GetParam().first) + "/" + mode), Passes());
}

INSTANTIATE_TEST_SUITE_P(Own, RealTraining,
                         testing::ValuesIn(std::vector<RealTraining::ParamType>{
                             {"rmsprop", {"amp-fp16+resume", "fsdp+resume"}},
                             {"adagrad", {"accumulate+resume", "sharded-optimizer", "pipeline+resume"}},
                             {"lbfgs", {"accumulate", "ddp", "resume"}},
                             {"signum", {"amp-bf16", "data-parallel", "resume"}},
                             {"grouped", {"fsdp", "pipeline"}},
                             {"turns", {"fused-optimizer+resume", "ddp", "pipeline", "fsdp"}},
                             {"scalar", {"accumulate", "amp-bf16", "ddp"}},
                             {"mean_term", {"ddp", "accumulate+amp-bf16"}},
                             {"contrastive", {"ddp", "fsdp"}},
                             {"float_labels", {"resume"}},
                             {"powers", {"ddp"}},
                             {"draws", {"ddp", "data-parallel", "amp-bf16"}},
                             {"one", {"amp-bf16", "fused-optimizer"}},
                             {"projected", {"fsdp"}},
                             {"recurrent", {"ddp+accumulate", "data-parallel", "resume"}},
                             {"growing", {"resume+fused-optimizer", "ddp", "data-parallel"}},
                             {"ever_growing", {"resume", "amp-bf16"}},
                             {"sparse", {"ddp", "amp-fp16", "fused-optimizer", "fsdp", "data-parallel+accumulate"}},
                             {"sparse_adagrad", {"resume", "ddp"}},
                             {"scripted", {"ddp-sync-bn", "accumulate"}}}),
                         [](const auto& test) { return test.param.first; });

TEST(RealTrainings, StillShowTheirFaults) {
  EXPECT_THAT(check("ungathered/ddp"), Diverges("forward-differs"));
  for (const char* name :
       {"signum", "lbfgs", "turns", "contrastive", "recurrent", "sparse", "growing", "ever_growing", "mean_term"})
    EXPECT_EQ(check(std::string(name) + "/ddp", {"--fault", "gradients-summed"}).verdict, "diverged") << name;
  for (const char* name : {"signum", "rmsprop"})
    EXPECT_EQ(check(std::string(name) + "/resume", {"--fault", "resume-drops-moments"}).step, 4) << name;
  EXPECT_THAT(check("draws/ddp", {"--fault", "sampler-seed-per-rank"}), Diverges("inputs-differ"));
}

TEST(RealTrainings, AreSkippedWithTheReasonWhereAModeCannotServeThem) {
  for (const auto& [name, reason] : std::vector<std::pair<const char*, const char*>>{
           {"one/ddp", "batch of 1 is too small"},
           {"one/accumulate", "use --batch 2"},
           {"contrastive/accumulate", "gathers the whole batch"},
           {"growing/fsdp", "parameters grow"},
           {"signum/fsdp", "whole tensors"},
           {"spare/ddp+checkpoint", "idle at times"},
           {"unsaved/resume", "no save and load"},
           {"rmsprop/fused-optimizer", "from a factory"},
           {"quantiles/amp-bf16", "lacks a kernel for this mode: \"ndtri_cpu\" not implemented for 'BFloat16'"}}) {
    const Outcome outcome = check(name);
    EXPECT_EQ(outcome.verdict, "skipped") << outcome.message;
    EXPECT_THAT(in_one_line(outcome), testing::HasSubstr(reason));
  }
  EXPECT_THAT(in_one_line(check("residual/pipeline")), testing::HasSubstr("cannot be divided at a region"));
  EXPECT_THAT(in_one_line(check("scalar/pipeline", {"--replicas", "3"})), testing::HasSubstr("at most 2 stages"));
}

TEST(RealTrainings, HaveTheirMistakesNamed) {
  EXPECT_THAT(in_one_line(check("unregistered/fused-optimizer")), testing::HasSubstr("has unregistered state"));
  EXPECT_THAT(in_one_line(check("summed/accumulate")), testing::HasSubstr("the loss is a sum over the batch"));
  EXPECT_THAT(in_one_line(check("recurrent/resume", {"--batch", "30"})),
              testing::HasSubstr("a row for each of the batch's 30"));
}

}  // namespace
}  // namespace lockstep
