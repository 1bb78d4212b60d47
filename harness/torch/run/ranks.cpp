#include "harness/torch/run/ranks.hpp"

#include <ATen/Parallel.h>

#include "harness/core/report/json.hpp"
#include "harness/torch/run/rank_server.hpp"

namespace lockstep {
namespace {

Ranks* current = nullptr;

/// All that a rank needs to make the trainer.
nlohmann::json training_of(const Case& chosen, const TrainingConfig& variant) {
  RunSpec spec = chosen.options;
  spec.seed = variant.seed;
  spec.replicas = variant.replicas;
  spec.device = c10::DeviceTypeName(variant.device.type(), /*lower_case=*/true);
  return {{"case", chosen.name},
          {"spec", spec},
          {"storage", variant.storage},
          {"timed", variant.timed},
          {"audited", variant.audited},
          {"cuts", variant.cuts},
          {"stock_draws", !variant.stock_draws.empty()}};
}

/// The ranks choose their kernels as this process does, and their alerts become its own.
Message ask_ranks(WorkerPool& pool, const char* what, nlohmann::json fields) {
  fields["do"] = what;
  fields["deterministic"] = at::globalContext().deterministicAlgorithms();
  fields["warn_only"] = at::globalContext().deterministicAlgorithmsWarnOnly();
  fields["threads"] = std::max(1, at::get_num_threads() / pool.local_size());
  Message answer = pool.ask({.fields = std::move(fields)});
  for (const std::string& alert : answer.fields.value("alerts", std::vector<std::string>())) TORCH_WARN(alert);
  return answer;
}

class RemoteTrainer final : public Training {
 public:
  RemoteTrainer(std::shared_ptr<WorkerPool> pool, const Case& chosen, const TrainingConfig& variant)
      : pool_(std::move(pool)) {
    const nlohmann::json told = ask("make", training_of(chosen, variant)).fields;
    transport_ = {.backend = told["backend"], .own_devices = told["own_devices"]};
  }

  ~RemoteTrainer() override {
    try {
      if (!pool_->failed()) ask("drop");
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): its work is done; the pool now counts as failed
    }
  }

  Tensors enter() override { return ask("enter").tensors; }
  Tensors step() override {
    const Message record = ask("step");
    for (const auto& [key, placement] : record.fields.value("placements", std::map<std::string, std::string>()))
      transport_.placements.set(key, placement);
    return record.tensors;
  }
  Tensors evaluate() override { return ask("evaluate").tensors; }
  double train(std::int64_t steps) override { return ask("train", {{"steps", steps}}).fields["most"]; }
  Judgement audited() override { return ask("audited").fields; }
  [[nodiscard]] std::optional<Transport> transport() const override { return transport_; }

 private:
  Message ask(const char* what, nlohmann::json fields = {}) {
    fields["trainer"] = number_;
    return ask_ranks(*pool_, what, std::move(fields));
  }

  static inline std::int64_t made = 0;
  std::int64_t number_ = made++;
  std::shared_ptr<WorkerPool> pool_;
  Transport transport_;
};

}  // namespace

Ranks::Ranks(const Options& options) : timeout_(options.timeout) {
  if (given_) pool_ = std::make_shared<WorkerPool>(given_->size, given_, timeout_);
  current = this;
}

Ranks::~Ranks() { current = nullptr; }

std::shared_ptr<WorkerPool> Ranks::pool_for(const TrainingConfig& config) {
  if (current == nullptr) throw std::logic_error("a distributed case runs only under lockstep::main");
  std::shared_ptr<WorkerPool>& pool = current->pool_;
  if (!current->given_ && (!pool || pool->failed() || pool->size() != config.replicas)) {
    pool.reset();
    pool = std::make_shared<WorkerPool>(static_cast<int>(config.replicas), std::nullopt, current->timeout_);
  }
  return pool;
}

std::unique_ptr<Training> Ranks::trainer(const Case& chosen, const TrainingConfig& variant) {
  return std::make_unique<RemoteTrainer>(pool_for(variant), chosen, variant);
}

Memory Ranks::memory(const Case& chosen, const TrainingConfig& timed) {
  const nlohmann::json most = ask_ranks(*pool_for(timed), "meter", training_of(chosen, timed)).fields;
  return {.peak = most["peak"], .held = most["held"]};
}

}  // namespace lockstep
