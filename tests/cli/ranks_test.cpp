#include <sys/prctl.h>

#include <chrono>
#include <csignal>
#include <thread>

#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

using std::chrono::steady_clock;
using namespace std::chrono_literals;

std::vector<pid_t> children_of(pid_t parent) {
  std::ifstream list("/proc/" + std::to_string(parent) + "/task/" + std::to_string(parent) + "/children");
  return {std::istream_iterator<pid_t>(list), {}};
}

bool is_training(pid_t rank) {
  std::ifstream log("/proc/" + std::to_string(rank) + "/fd/2");
  return std::string(std::istreambuf_iterator<char>(log), {}).find("at step 3") != std::string::npos;
}

std::string openmp_file(const std::string& process) {
  return "/dev/shm/__KMP_REGISTERED_LIB_" + process + "_" + std::to_string(getuid());
}

/// A long case on several ranks, caught in mid-training. Orphans would become this process's children.
class Mishap : public testing::Test {
 protected:
  void start(const std::string& flags, const std::string& name = "ensemble/ddp", std::size_t count = 3) {
    prctl(PR_SET_CHILD_SUBREAPER, 1);
    leader.emplace("mkdir tmp && TMPDIR=$PWD/tmp exec ./lockstep check " + name + " --replicas " +
                   std::to_string(count) + " --steps 100000 --json - " + flags);
    const auto deadline = steady_clock::now() + 120s;
    while (ranks.size() < count || !is_training(ranks.back())) {
      ASSERT_LT(steady_clock::now(), deadline);
      std::this_thread::sleep_for(50ms);
      ranks = children_of(leader->pid);
    }
  }

  void TearDown() override {
    const auto deadline = steady_clock::now() + 15s;
    while (waitpid(-1, nullptr, WNOHANG) >= 0 && steady_clock::now() < deadline) std::this_thread::sleep_for(10ms);
    const std::vector<pid_t> orphans = children_of(getpid());
    EXPECT_EQ(orphans, std::vector<pid_t>());
    for (const pid_t orphan : orphans) kill(orphan, SIGKILL);
    EXPECT_TRUE(std::filesystem::is_empty(leader->folder.path() / "tmp"));
  }

  std::string reason_for_error() {
    const Exited outcome = leader->wait();
    EXPECT_EQ(outcome.status, 2);
    for (const pid_t rank : ranks) EXPECT_FALSE(std::filesystem::exists(openmp_file(std::to_string(rank))));
    return outcome.first_case()["reason"];
  }

  std::optional<Shell> leader;
  std::vector<pid_t> ranks;
};

class Death : public Mishap, public testing::WithParamInterface<int> {};

TEST_P(Death, EndsTheCaseWithThatRanksLastWords) {
  ASSERT_NO_FATAL_FAILURE(start(""));
  const auto then = steady_clock::now();
  kill(ranks[GetParam()], SIGKILL);
  const std::string reason = reason_for_error();
  EXPECT_LT(steady_clock::now() - then, 15s);
  EXPECT_SAYS(reason, "rank " + std::to_string(GetParam()) + " was killed by signal 9");
  EXPECT_SAYS(reason, "ensemble/ddp at step");
}

INSTANTIATE_TEST_SUITE_P(Ranks, Death, testing::Values(0, 2));

class DeathInAMesh : public Mishap, public testing::WithParamInterface<const char*> {};

TEST_P(DeathInAMesh, EndsTheCaseWithThatRanksLastWords) {
  ASSERT_NO_FATAL_FAILURE(start("", GetParam(), 4));
  kill(ranks[2], SIGKILL);
  EXPECT_SAYS(reason_for_error(), "rank 2 was killed by signal 9");
}

INSTANTIATE_TEST_SUITE_P(Ranks, DeathInAMesh,
                         testing::Values("transformer/fsdp", "transformer/pipeline", "transformer/fsdp+tensor-parallel",
                                         "transformer/pipeline+ddp+amp-bf16"));
INSTANTIATE_TEST_SUITE_P(SlowRanks, DeathInAMesh, testing::Values("resnet50/fsdp"));

TEST_F(Mishap, AStoppedRankEndsTheCaseAfterTheTimeout) {
  ASSERT_NO_FATAL_FAILURE(start("--timeout 10"));
  kill(ranks[1], SIGSTOP);
  EXPECT_SAYS(reason_for_error(), "within --timeout 10.\nrank 1 is stopped. Its last words: ensemble/ddp at step");
}

class LeaderGone : public Mishap, public testing::WithParamInterface<int> {};

TEST_P(LeaderGone, LeavesNoRankEvenIfItWasStopped) {
  ASSERT_NO_FATAL_FAILURE(start(""));
  kill(ranks[1], SIGSTOP);
  kill(leader->pid, GetParam());
  EXPECT_EQ(leader->wait().status, 128 + GetParam());
}

INSTANTIATE_TEST_SUITE_P(Ranks, LeaderGone, testing::Values(SIGINT, SIGKILL));

TEST(Ranks, TheCaseAfterADeathGetsNewRanks) {
  const Shell leader("exec ./lockstep check ensemble/ddp ensemble/sharded-optimizer --steps 100 --json -");
  while (children_of(leader.pid).size() < 2) std::this_thread::sleep_for(5ms);
  kill(children_of(leader.pid).back(), SIGKILL);
  const nlohmann::json cases = nlohmann::json::parse(leader.wait().out)["cases"];
  EXPECT_EQ(cases[0]["verdict"], "error");
  EXPECT_EQ(cases[1]["verdict"], "equivalent");
}

TEST(Ranks, WhatAKilledProcessLeftUnderTheSameIdIsNoBusError) {
  const Exited outcome = Shell(": > " + openmp_file("$$") + " && exec ./lockstep check ensemble/kernel").wait();
  EXPECT_EQ(outcome.status, 0) << outcome.err;
}

TEST(SlowRanks, UnequalShardsPassOnThreeAndFourProcesses) {
  for (const char* replicas : {"3", "4"}) {
    const Exited outcome =
        run(std::string("check vgg16-bn/ddp-sync-bn flow/sharded-optimizer --strict --steps 3 --replicas ") + replicas);
    EXPECT_EQ(outcome.status, 0) << outcome.out;
  }
}

TEST(SlowRanks, ShardsAndStagesPassSharplyOnThreeAndFourProcesses) {
  for (const char* replicas : {"3", "4"}) {
    const Exited outcome =
        run(std::string("check transformer/fsdp transformer/pipeline --json - --replicas ") + replicas);
    ASSERT_EQ(outcome.status, 0) << outcome.out;
    const nlohmann::json cases = nlohmann::json::parse(outcome.out)["cases"];
    for (const nlohmann::json& one : cases) EXPECT_LT(one.at("resolution"), 1e-6);
  }
  EXPECT_SAYS(run("check transformer/fsdp+tensor-parallel --replicas 3").err, "makes no mesh of two axes");
}

TEST(Ranks, JoinTheJobOfTheRealTorchrun) {
  const std::string torchrun = "\"${LOCKSTEP_TORCHRUN:-torchrun}\"";
  if (Shell("command -v " + torchrun).wait().status != 0) GTEST_SKIP() << "set LOCKSTEP_TORCHRUN, or put it on PATH";
  const Exited outcome = Shell("GLOO_SOCKET_IFNAME=lo " + torchrun +
                               " --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1"
                               " --nproc-per-node 3 --no-python ./lockstep check vgg16/ddp --json -")
                             .wait();
  ASSERT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_EQ(outcome.first_case()["verdict"], "equivalent");
  EXPECT_EQ(outcome.first_case()["settings"]["replicas"], 3);
}

TEST(Ranks, AShellUnderSrunIsNoJob) {
  const std::string variables = "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=0 SLURM_PTY_PORT=1 ";
  EXPECT_EQ(Shell(variables + "./lockstep check canary-clamp/ddp --steps 1").wait().status, 0);
}

TEST(Ranks, AnIncompleteJobIsRefused) {
  for (const char* variables : {"WORLD_SIZE=2 RANK=0", "SLURM_STEP_NUM_TASKS=2 SLURM_PROCID=1"}) {
    const Exited outcome = Shell(std::string(variables) + " ./lockstep check vgg16/ddp").wait();
    EXPECT_EQ(outcome.status, 2);
    EXPECT_SAYS(outcome.err, "a job of 2 processes needs RANK, MASTER_ADDR and MASTER_PORT");
  }
}

}  // namespace
}  // namespace lockstep
