#include <gtest/gtest.h>

#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

/// Records two runs of the flags, and compares them.
Exited record_and_compare(const std::string& plain, const std::string& fast, const std::string& flags = "") {
  return Shell("./lockstep record " + plain + " " + flags + " --out a >&2 && ./lockstep record " + fast + " " + flags +
               " --out b >&2 && exec ./lockstep compare a b --json -")
      .wait();
}

TEST(Record, TracesOfAModeAndItsReferenceGetTheVerdictOfACheck) {
  const std::string exact = "--precision float64";
  EXPECT_LT(record_and_compare("transformer/reference", "transformer/ddp", exact).first_case()["resolution"], 1e-8);
  EXPECT_EQ(record_and_compare("ensemble/reference", "ensemble/vmap+amp-fp16").status, 0);
  EXPECT_EQ(record_and_compare("vgg16-bn/reference", "vgg16-bn/data-parallel", "--steps 1").status, 3);
  for (const auto& [fault, cause] : std::vector<std::pair<std::string, std::string>>{
           {"transformer/ddp --fault ddp-wrapper-bypassed", "replicas-differ"},
           {"transformer/resume --fault resume-drops-moments", "stale-state"},
           {"transformer/resume --fault resume-loses-rng", "random-stream"},
           {"transformer/amp-fp16 --fault overflow-poisons-momentum", "non-finite"},
           {"transformer/accumulate --fault ema-every-micro-batch", "stale-state"}}) {
    EXPECT_EQ(record_and_compare("transformer/reference", fault, exact).first_case()["cause"]["id"], cause) << fault;
  }
}

TEST(Record, OverwritesNothingUnasked) {
  const std::string record = "./lockstep record ensemble/vmap --out a";
  EXPECT_SAYS(Shell(record + " && " + record).wait().err, "a holds a trace already");
  EXPECT_EQ(Shell(record + " && " + record + " --overwrite").wait().status, 0);
  EXPECT_SAYS(Shell("mkdir a && touch a/notes && " + record + " --overwrite").wait().err, "a holds notes");
  EXPECT_SAYS(run("record ensemble --out a").err, "record takes one");
}

TEST(Compare, MemoryDoesNotGrowWithTheSteps) {
  const auto peak = [](const std::string& steps) {
    const Shell record("./lockstep record transformer/reference --out a --steps " + steps + " && cp -r a b");
    EXPECT_EQ(record.wait().status, 0);
    const std::string folder = " '" + record.folder.path().string() + "'/";
    const Exited outcome = run("compare" + folder + "a" + folder + "b");
    EXPECT_EQ(outcome.status, 0);
    return outcome.peak_kilobytes;
  };
  EXPECT_LT(peak("100"), peak("5") + 8000);  // the longer trace has 60 MB
}

TEST(SlowUpgrade, FollowsEveryWayOfHoldingState) {
  const Exited outcome =
      run("upgrade --from ./lockstep --to ./lockstep --steps 3 ensemble/vmap transformer/sharded-optimizer+amp-fp16 "
          "transformer/tensor-parallel --json -");
  ASSERT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_GT(outcome.first_case()["upgrade"]["to"]["samples_per_second"], 0);
}

TEST(Upgrade, SkipsAScenarioThatTheOldBuildLacks) {
  const Exited outcome =
      Shell(
          R"(printf '#!/bin/sh\ncase $* in list) echo "  ensemble/vmap";; *--help) exec ./lockstep "$@";; *) exit 2;; esac' >old &&
      chmod +x old && ./lockstep upgrade --from ./old --to ./lockstep --steps 1 canary-long-softmax ensemble/vmap)")
          .wait();
  EXPECT_SAYS(outcome.out, "1 error, 1 skipped");
}

/// An upgrade between two scripts that wrap the program. In place of timing it, each notes its turns and gives rates.
nlohmann::json upgrade_with_rates(const std::string& old_timing, const char* turns) {
  const auto side = [](const std::string& name, const std::string& timing) {
    return "cat >" + name + " <<'END'\n#!/usr/bin/env bash\ncase $* in " + timing +
           " *) exec ./lockstep \"$@\";; esac\nEND\n";
  };
  const Shell shell(side("old", old_timing) +
                    side("new",
                         "*--time-in-turns) echo lockstep is warm; for rate in {1..9}00; do read -r; printf N >>turns; "
                         "echo lockstep timed $rate; done;;") +
                    "chmod +x old new && ./lockstep upgrade --from ./old --to ./new --steps 1 ensemble/vmap --json -");
  const Exited outcome = shell.wait();
  EXPECT_EQ(outcome.status, 0) << outcome.out << outcome.err;
  EXPECT_EQ(shell.folder.read("turns"), turns);
  return outcome.first_case()["upgrade"];
}

TEST(Upgrade, TimesTheTwoSidesInTurnsAndGivesQuartiles) {
  const nlohmann::json upgrade = upgrade_with_rates(
      "*--time-in-turns) echo lockstep is warm; while read -r; do printf O >>turns; echo lockstep timed 100; done;;",
      "ONNOONNOONNOONNOON");
  EXPECT_EQ(upgrade["speedup"], 5);
  EXPECT_EQ(upgrade["speedup_quartiles"], (std::vector{3, 7}));
  EXPECT_EQ(upgrade["to"]["samples_per_second_quartiles"], (std::vector{300, 700}));
}

TEST(Upgrade, AFollowerTakesTheStoredStateAndInputsAtEachStep) {
  for (const std::string name : {"ensemble/vmap", "resnet50/sharded-optimizer", "resnet50/tensor-parallel"}) {
    // Under its own seed it would have other weights and samples.
    const std::string record = "./lockstep record " + name + " --precision float64 --steps 2 --batch 8 --out ";
    std::string command = record + "a --seed 1 >&2 && ";
    command += record + "b --follow a >&2 && exec ./lockstep compare a b --json -";
    const Exited outcome = Shell(command).wait();
    EXPECT_EQ(outcome.status, 0) << name << outcome.out;
  }
}

TEST(Upgrade, FindsTheTwoRealDifferencesBefore2_14) {
  const char* old = std::getenv("LOCKSTEP_OLD_PROGRAM");
  if (old == nullptr) GTEST_SKIP() << "set LOCKSTEP_OLD_PROGRAM to a build against LibTorch 2.13 or older";
  const Exited outcome =
      run(std::string("upgrade --json - --to ./lockstep 'canary-*/fused-optimizer' --from '") + old + "'");
  EXPECT_EQ(outcome.status, 1);
  std::map<std::string, std::string> changed;
  const nlohmann::json result = nlohmann::json::parse(outcome.out);
  for (const nlohmann::json& one : result["cases"]) {
    if (!one.contains("resolution")) changed[one["name"]] = one["upgrade"].value("operator", "");
  }
  ASSERT_EQ(changed.size(), 2) << outcome.out;
  EXPECT_SAYS(changed["canary-bf16-sgd/fused-optimizer"], "aten::_fused_sgd_");
  EXPECT_SAYS(changed["canary-clamp/fused-optimizer"], "ClampBackward");
}

}  // namespace
}  // namespace lockstep
