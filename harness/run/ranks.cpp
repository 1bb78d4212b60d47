#include "harness/run/ranks.hpp"

#include <ATen/Parallel.h>

#include "harness/report/json.hpp"
#include "harness/run/rank_server.hpp"

namespace lockstep {
namespace {

Ranks* current = nullptr;

/// All that a rank needs to make the trainer.
nlohmann::json training_of(const Case& chosen, const Job& variant) {
  Options options = chosen.options;
  options.seed = variant.seed;
  options.replicas = variant.replicas;
  options.device = c10::DeviceTypeName(variant.device.type(), /*lower_case=*/true);
  return {{"case", chosen.name},    {"options", options},         {"storage", variant.storage},
          {"timed", variant.timed}, {"audited", variant.audited}, {"stock_draws", !variant.stock_draws.empty()}};
}

/// The ranks choose their kernels as this process does, and their alerts become its own.
Message ask_ranks(Crew& crew, const char* what, nlohmann::json fields) {
  fields["do"] = what;
  fields["deterministic"] = at::globalContext().deterministicAlgorithms();
  fields["warn_only"] = at::globalContext().deterministicAlgorithmsWarnOnly();
  fields["threads"] = std::max(1, at::get_num_threads() / crew.local_size());
  Message answer = crew.ask({.fields = std::move(fields)});
  for (const std::string& alert : answer.fields.value("alerts", std::vector<std::string>())) TORCH_WARN(alert);
  return answer;
}

class RemoteTrainer final : public Trainer {
 public:
  RemoteTrainer(std::shared_ptr<Crew> crew, const Case& chosen, const Job& variant) : crew_(std::move(crew)) {
    const nlohmann::json told = ask("make", training_of(chosen, variant)).fields;
    placement_ = {.backend = told["backend"], .own_devices = told["own_devices"]};
  }

  ~RemoteTrainer() override {
    try {
      if (!crew_->failed()) ask("drop");
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its work is done; the crew now counts as failed
    }
  }

  Tensors enter() override { return ask("enter").tensors; }
  Tensors step() override { return ask("step").tensors; }
  Tensors evaluate() override { return ask("evaluate").tensors; }
  double train(std::int64_t steps) override { return ask("train", {{"steps", steps}}).fields["most"]; }
  Judgement audited() override { return ask("audited").fields; }
  [[nodiscard]] std::optional<Placement> placement() const override { return placement_; }

 private:
  Message ask(const char* what, nlohmann::json fields = {}) {
    fields["trainer"] = number_;
    return ask_ranks(*crew_, what, std::move(fields));
  }

  static inline std::int64_t made = 0;
  std::int64_t number_ = made++;
  std::shared_ptr<Crew> crew_;
  Placement placement_;
};

}  // namespace

Ranks::Ranks(const Options& options) : timeout_(options.timeout) {
  if (given_) crew_ = std::make_shared<Crew>(given_->size, given_, timeout_);
  current = this;
}

Ranks::~Ranks() { current = nullptr; }

std::shared_ptr<Crew> Ranks::crew_for(const Job& job) {
  if (current == nullptr) throw std::logic_error("a distributed case runs only under lockstep::main");
  std::shared_ptr<Crew>& crew = current->crew_;
  if (!current->given_ && (!crew || crew->failed() || crew->size() != job.replicas)) {
    crew.reset();
    crew = std::make_shared<Crew>(static_cast<int>(job.replicas), std::nullopt, current->timeout_);
  }
  return crew;
}

std::unique_ptr<Trainer> Ranks::trainer(const Case& chosen, const Job& variant) {
  return std::make_unique<RemoteTrainer>(crew_for(variant), chosen, variant);
}

std::int64_t Ranks::peak_bytes(const Case& chosen, const Job& timed) {
  return ask_ranks(*crew_for(timed), "meter", training_of(chosen, timed)).fields["most"];
}

}  // namespace lockstep
