#include "harness/run/ranks.hpp"

#include <ATen/Parallel.h>

#include "harness/report/json.hpp"
#include "harness/run/rank_server.hpp"

namespace lockstep {
namespace {

Ranks* current = nullptr;

class RemoteTrainer final : public Trainer {
 public:
  RemoteTrainer(std::shared_ptr<Crew> crew, const Case& chosen, const Job& variant) : crew_(std::move(crew)) {
    Options options = chosen.options;
    options.seed = variant.seed;
    options.replicas = variant.replicas;
    options.device = c10::DeviceTypeName(variant.device.type(), /*lower_case=*/true);
    ask("make", {{"case", chosen.name},
                 {"options", options},
                 {"storage", variant.storage},
                 {"timed", variant.timed},
                 {"audited", variant.audited},
                 {"stock_draws", !variant.stock_draws.empty()}});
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
  double train(std::int64_t steps) override { return ask("train", {{"steps", steps}}).fields["seconds"]; }
  Judgement audited() override { return ask("audited").fields; }
  [[nodiscard]] std::optional<Placement> placement() const override { return placement_; }

 private:
  Message ask(const char* what, nlohmann::json fields = {}) {
    fields["do"] = what;
    fields["trainer"] = number_;
    fields["deterministic"] = at::globalContext().deterministicAlgorithms();
    fields["threads"] = std::max(1, at::get_num_threads() / crew_->local_size());
    Message answer = crew_->ask({.fields = std::move(fields)});
    const nlohmann::json& told = answer.fields;
    if (told.contains("backend")) placement_ = {.backend = told["backend"], .own_devices = told["own_devices"]};
    if (told.contains("peak_bytes")) placement_.peak_bytes = told["peak_bytes"].get<std::int64_t>();
    return answer;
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

std::unique_ptr<Trainer> Ranks::trainer(const Case& chosen, const Job& variant) {
  if (current == nullptr) throw std::logic_error("a distributed case runs only under lockstep::main");
  std::shared_ptr<Crew>& crew = current->crew_;
  if (!current->given_ && (!crew || crew->failed() || crew->size() != variant.replicas)) {
    crew.reset();
    crew = std::make_shared<Crew>(static_cast<int>(variant.replicas), std::nullopt, current->timeout_);
  }
  return std::make_unique<RemoteTrainer>(crew, chosen, variant);
}

}  // namespace lockstep
