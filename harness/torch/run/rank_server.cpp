#include "harness/torch/run/rank_server.hpp"

#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <cstdlib>
#include <iostream>
#include <map>

#include "harness/core/report/json.hpp"
#include "harness/torch/distributed/channel.hpp"
#include "harness/torch/distributed/gather.hpp"
#include "harness/torch/distributed/group.hpp"
#include "harness/torch/run/check.hpp"
#include "harness/torch/run/kernel_choice.hpp"
#include "harness/torch/run/peak_memory.hpp"
#include "harness/torch/train/stock_draws.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

class Server {
 public:
  Server(const World& world, std::chrono::seconds timeout) : group_(world, timeout) {}

  [[nodiscard]] const Group& group() const { return group_; }

  /// For the log, which gives a rank its last words.
  [[nodiscard]] std::string describe(const Json& request) const {
    const auto found = runs_.find(request.value("trainer", -1));
    if (found == runs_.end()) return "setting up " + request.value("case", "");
    return fmt::format("{} at step {}: in '{}'", found->second.name, found->second.steps, request.value("do", ""));
  }

  /// Rank 0's answer is the one that counts.
  Message answer(const Json& request) {
    if (at::get_num_threads() != request["threads"]) at::set_num_threads(request["threads"]);
    if (!request["deterministic"] && is_timed(request)) {
      const Production production;
      return carry_out(request);
    }
    const bool strict = request["deterministic"] && !request["warn_only"];
    const Determinism determinism(strict ? Determinism::Level::Strict : Determinism::Level::Warn);
    Message answer = carry_out(request);
    if (request["deterministic"] && !determinism.alerts().empty()) answer.fields["alerts"] = determinism.alerts();
    return answer;
  }

 private:
  struct Served {
    std::string name;
    bool timed = false;
    std::int64_t steps = 0;
    Mesh mesh;
    std::unique_ptr<Training> trainer;
  };

  [[nodiscard]] bool is_timed(const Json& request) const {
    return request.contains("timed") ? request["timed"].get<bool>() : runs_.at(request["trainer"]).timed;
  }

  Message carry_out(const Json& request) {
    const std::string what = request["do"];
    if (what == "meter") {
      const Case chosen = case_of(request);
      const Memory own = memory_of(chosen, chosen.config);
      const Json peak = most_of(own.peak).fields["most"];
      return {.fields = {{"peak", peak}, {"held", most_of(own.held).fields["most"]}}};
    }
    Served& run = runs_[request["trainer"]];
    if (what == "make") return make(run, case_of(request));
    if (what == "train") return most_of(run.trainer->train(request["steps"]));
    if (what == "enter") return {.tensors = gather(group_, run.mesh, run.trainer->enter(), *run.trainer)};
    if (what == "evaluate") return {.tensors = run.trainer->evaluate()};
    if (what == "audited") return audited(run);
    if (what == "step") return step(run);
    runs_.erase(request["trainer"].get<std::int64_t>());
    return {};
  }

  /// With the training as this rank is to train it.
  Case case_of(const Json& request) {
    Case chosen = Case::make(request["case"], request["spec"].get<RunSpec>());
    TrainingConfig& config = chosen.config;
    if (config.device.is_cuda()) config.device = group_.use_gpu();
    config.group = &group_.for_production();
    config.storage = request["storage"];
    config.timed = request["timed"];
    config.audited = request["audited"];
    config.cuts = request["cuts"];
    if (request["stock_draws"]) config.stock_draws = find_stock_draws(config).axes;
    return chosen;
  }

  Message make(Served& run, const Case& chosen) {
    run.name = chosen.name;
    run.timed = chosen.config.timed;
    run.mesh = chosen.config.mesh;
    run.trainer = chosen.candidate(chosen.config);
    const bool cuda = chosen.config.device.is_cuda();
    return {.fields = {{"backend", cuda ? group_.gpu_transport() : "Gloo"},
                       {"own_devices", cuda ? group_.has_own_gpus() : group_.size() == 1}}};
  }

  Message step(Served& run) {
    const Tensors own = run.trainer->step();
    Message record{.tensors = gather(group_, run.mesh, own, *run.trainer)};
    if (run.steps++ > 0) return record;
    for (const auto& [key, tensor] : own) {
      const Placement placement = run.trainer->placement_of(run.mesh.begin()->first, key, tensor);
      if (placement.kind != Placement::Kind::Replicated && kind_of(key) != Kind::Cut)
        record.fields[key] = placement.text();
    }
    record.fields = {{"placements", record.fields}};
    return record;
  }

  /// What all the ranks' audits found.
  Message audited(Served& run) {
    Judgement joint = run.trainer->audited();
    std::set<std::string> not_audited;
    const std::vector<Message> all = group_.gather({.fields = joint});
    joint.tensors = 0;
    for (const Message& message : all) {
      const Judgement own = message.fields;
      joint.tensors += own.tensors;
      joint.allowance_used = std::max(joint.allowance_used, own.allowance_used);
      not_audited.insert(own.unjudged.begin(), own.unjudged.end());
      if (own.finding && !joint.finding) joint.finding = own.finding;
    }
    joint.unjudged.assign(not_audited.begin(), not_audited.end());
    if (joint.finding) joint.verdict = Verdict::Diverged;
    return {.fields = joint};
  }

  /// The job is as slow, and as large, as its worst rank.
  Message most_of(const Json& own) {
    Json most = own;
    for (const Message& other : group_.gather({.fields = {{"own", own}}})) most = std::max(most, other.fields["own"]);
    return {.fields = {{"most", most}}};
  }

  Group group_;
  std::map<std::int64_t, Served> runs_;
};

void serve(Server& server, bool logged) {
  std::optional<Channel> leader;
  if (server.group().rank() == 0) leader.emplace(Descriptor(number_from(kChannelVariable).value_or(-1)));
  while (true) {
    const Json request = server.group().broadcast(leader ? leader->receive() : Message()).fields;
    if (request["do"] == "quit") {
      // Rank 0 stays until all have heard.
      (void)server.group().gather({});
      if (leader) leader->send({});
      return;
    }
    if (logged) std::cerr << server.describe(request) + "\n";
    const Message answer = server.answer(request);
    if (leader) leader->send(answer);
  }
}

}  // namespace

void serve_as_rank(const World& world, std::chrono::seconds timeout, bool logged) {
  dup2(STDERR_FILENO, STDOUT_FILENO);  // Gloo and NCCL print there, and it may be kept for JSON
  std::optional<Server> server;
  try {
    if (logged) std::cerr << fmt::format("meeting the other ranks at {}:{}\n", world.address, world.port);
    server.emplace(world, timeout);
    serve(*server, logged);
    std::_Exit(0);
  } catch (const std::exception& error) {
    std::cerr << fmt::format("error on rank {}: {}\n", world.rank, message_of(error));
    std::_Exit(kExitError);
  }
}

}  // namespace lockstep
