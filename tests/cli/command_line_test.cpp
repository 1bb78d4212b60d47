#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

TEST(CommandLine, BadInputNamesTheFlagTheValueAndWhatIsAllowed) {
  for (const auto& [arguments, complaint] : std::vector<std::pair<std::string, std::string>>{
           {"", "no verb; begin with one of list, check"},
           {"chek", "begin with one of"},
           {"check vgg17", "no known scenario; use one of "},
           {"check vgg16/fast", "'vgg16/fast' has no known mode 'fast'; use one of "},
           {"check vgg16/ddp+", "has no known mode ''"},
           {"check vgg16/ddp+ddp", "names ddp twice"},
           {"check vgg16/accumulate --batch 1", "--batch 1 is too small for the micro-batches in vgg16; use 2 to 4096"},
           {"check 'none*'", "'none*' selects no case"},
           {"check vgg16/reference", "is what the other modes are held to"},
           {"check --fault oops", "there is no fault 'oops'"},
           {"check ensemble/vmap --fault gradients-summed",
            "does not fit ensemble/vmap: it needs two or more replicas"},
           {"selftest 'none*'", "selects no fault"},
           {"check --steps 0", "--steps 0 is not allowed; use a whole number from 1 to 1000000"},
           {"check --seed 1.5", "--seed 1.5 is not allowed"},
           {"check --members 99999999999999999999", "use a whole number from 1 to 16384"},
           {"check --size huge", "--size: huge not in {small,full}"},
           {"check vgg16 --batch 16 --replicas 32", "--replicas 32 is more than the batch of 16 in vgg16; use 1 to 16"},
           {"check resnet50 --replicas 13", "too few for the batch norm in resnet50; use 1 to 12"},
           {"check ensemble --require 'vgg*'", "--require 'vgg*' matches none of the selected cases"},
           {"check --seeds 3", "--seeds requires --learning"},
           {"check --known-failure vgg16 ' '", "--known-failure needs a reason"},
           {"check --tolerance vgg16 loss 2 why",
            "--tolerance 2 is not allowed; use a relative error above 0 and below 1"},
           {"replay nowhere.pt", "nowhere.pt is not a file"},
           {"replay lockstep", "is no call that the audit saved"},
           {"check --timeout 0", "--timeout 0 is not allowed"},
           {"check --data nowhere", "--data nowhere: it is not a folder"},
           {"check --json nowhere/result.json", "--json nowhere/result.json cannot be written"},
       }) {
    const Exited outcome = run(arguments);
    EXPECT_EQ(outcome.status, 2) << arguments;
    EXPECT_EQ(outcome.out, "") << arguments;
    EXPECT_SAYS(outcome.err, complaint);
  }
}

TEST(CommandLine, AMissingGpuIsAnError) {
  const Exited outcome = Shell("CUDA_VISIBLE_DEVICES= ./lockstep check --device cuda").wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_SAYS(outcome.err, "--device cuda: ");
}

TEST(CommandLine, AModeThatNeedsAGpuSkipsUnlessItIsRequired) {
  const auto without_gpu = [](const std::string& flags) {
    return Shell("CUDA_VISIBLE_DEVICES= ./lockstep check " + flags).wait();
  };
  EXPECT_EQ(without_gpu("vgg16/cuda-graph").status, 77);
  EXPECT_EQ(without_gpu("vgg16/ddp --device cuda --if-available").status, 77);
  EXPECT_EQ(without_gpu("--require '*' vgg16/cuda-graph").status, 2);
  EXPECT_EQ(without_gpu("ensemble/vmap ensemble/tf32 --require '*/vmap'").status, 0);
  EXPECT_SAYS(without_gpu("vgg16/tf32 --junit -").out, "<skipped message=\"it needs a GPU");
}

TEST(CommandLine, ModesCombineInAnyOrderUnlessBothTakeOverTheStep) {
  const auto logic = [](const std::string& name) {
    return run("check " + name + " --json -").first_case()["checks"][0];
  };
  const nlohmann::json one_way = logic("ensemble/vmap+accumulate+resume+fused-optimizer");
  EXPECT_EQ(one_way["verdict"], "equivalent");
  EXPECT_EQ(logic("ensemble/fused-optimizer+resume+accumulate+vmap"), one_way);
  EXPECT_SAYS(run("check vgg16/ddp+data-parallel").out, "skipped: data-parallel and ddp each take over the whole step");
}

TEST(CommandLine, StepsThatStopShortOfTheResumeAreNoPass) {
  const Exited outcome = run("check ensemble/resume --steps 4");
  EXPECT_EQ(outcome.status, 3);
  EXPECT_SAYS(outcome.out, "--steps 5");
  EXPECT_EQ(run("check transformer/fused-optimizer --fault graph-freezes-lr --steps 1").status, 3);
}

TEST(CommandLine, APairThatDoesNotFitIsSkippedWithItsReason) {
  const Exited outcome = run("check flow/vmap --json -");
  EXPECT_EQ(outcome.status, 77);
  EXPECT_EQ(outcome.first_case()["verdict"], "skipped");
  EXPECT_SAYS(outcome.first_case()["reason"].get<std::string>(), "calls autograd");
}

TEST(CommandLine, ADivergenceHasItsStepTensorCauseAndAReplayThatWorks) {
  const Exited outcome = run("check ensemble/data-parallel --fault gradients-summed --seed 7 --replicas 2 --json -");
  const nlohmann::json result = outcome.first_case();
  EXPECT_EQ(outcome.status, 1);
  EXPECT_EQ(result["first"], (nlohmann::json{{"step", 0}, {"tensor", "loss"}}));
  EXPECT_EQ(result["cause"]["id"], "gradient-scale");
  EXPECT_NEAR(result["cause"]["factor"], 2, 1e-12);
  EXPECT_FALSE(result.contains("resolution"));
  EXPECT_EQ(Shell(result["replay"].get<std::string>() + " --json -").wait().first_case()["cause"], result["cause"]);
}

TEST(CommandLine, TheFoundingMistakesAreExplainedInTheirUsersWords) {
  EXPECT_SAYS(run("check ensemble/vmap --fault stacked-copy-not-optimized").out, "stack_module_state");
  const std::string flow = run("check flow/data-parallel --fault replica-parameters-hidden").out;
  EXPECT_SAYS(flow, "blocks.*.residual.*");
  EXPECT_SAYS(flow, "parameters()");
}

TEST(CommandLine, BatchNormPerReplicaPassesWithItsSizeUnlessStrict) {
  const nlohmann::json lenient = run("check vgg16-bn/data-parallel --steps 1 --json -").first_case();
  EXPECT_EQ(lenient["verdict"], "equivalent");
  EXPECT_GT(lenient["contract"]["gradient_difference"], 0.1);
  EXPECT_EQ(lenient["settings"]["own_devices"], false);
  EXPECT_EQ(run("check vgg16-bn/data-parallel --strict --json -").first_case()["cause"]["id"], "batch-statistics");
}

TEST(CommandLine, AKnownFailureMustFailAndShowsItsReason) {
  const std::string known = " --known-failure 'ensemble/*' 'waits for upstream'";
  const Exited failing = run("check ensemble/vmap --fault members-averaged" + known);
  EXPECT_EQ(failing.status, 0);
  EXPECT_SAYS(failing.out, "DIVERGED");
  EXPECT_SAYS(failing.out, "This is a known failure: waits for upstream");
  const Exited mended = run("check" + known + " ensemble/vmap");
  EXPECT_EQ(mended.status, 1);
  EXPECT_SAYS(mended.out, "UNEXPECTED");
}

TEST(CommandLine, AToleranceCoversOnlyItsTensorsAndLowersTheResolution) {
  const std::string faulty =
      "check ensemble/vmap --members 2 --fault members-averaged --json - --tolerance ensemble loss 0.6 'a mean'";
  EXPECT_EQ(run(faulty).first_case()["first"]["tensor"], "grad/1.fc.bias");
  const nlohmann::json allowed = run(faulty + " --tolerance '*' 'grad/*' 0.6 'Adam hides it'").first_case();
  EXPECT_EQ(allowed["resolution"], 0.6);
  EXPECT_SAYS(allowed["unjudged"].dump(), "Adam hides it");
}

TEST(CommandLine, AFailingKernelIsNamedAndReplaysAlone) {
  const nlohmann::json result = run("check ensemble/ddp --fault kernel-drops-tail --json -").first_case();
  EXPECT_EQ(result["cause"]["phase"], "in the update");
  EXPECT_EQ(result["cause"]["evidence"][0], "lockstep_faults::vector_add_(float32[1, 2], float32[1, 2])");
  EXPECT_SAYS(result["checks"][2]["not_judged"].dump(), "c10d::allreduce_");
  const std::string saved = result["cause"]["saved_call"];
  EXPECT_EQ(run("replay '" + saved + "' --json -").first_case()["cause"]["evidence"], result["cause"]["evidence"]);
  std::filesystem::remove(saved);
}

TEST(CommandLine, LearningGivesCurvesAndTellsAStallFromAMatch) {
  const nlohmann::json right = run("check ensemble/vmap --learning --steps 40 --json -").first_case();
  EXPECT_EQ(right["learning"]["answer"], "learns-the-same");
  EXPECT_EQ(right["learning"]["curves"][9]["control"].size(), 40);
  const nlohmann::json broken =
      run("check ensemble/vmap --learning --steps 40 --fault stacked-copy-not-optimized --json -").first_case();
  EXPECT_EQ(broken["learning"]["answer"], "learns-worse");
  EXPECT_EQ(broken["learning"]["candidate"]["stalls"], 10);
  EXPECT_EQ(broken["cause"]["id"], "missing-gradient");
  EXPECT_EQ(run("check ensemble/vmap --learning --steps 40 --seeds 2").status, 3);
}

TEST(CommandLine, ADecisionThatRoundingFlipsIsNoAlarm) {
  for (const char* flags :
       {"canary-tied-maxima/amp-bf16", "canary-tied-maxima/amp-bf16 --seed 3", "canary-clamp/amp-fp16 --seed 3"}) {
    EXPECT_EQ(run(std::string("check ") + flags).status, 0) << flags;
  }
}

TEST(CommandLine, AFactorIsFoundBehindClipping) {
  const Exited outcome = run("check transformer/data-parallel --fault shard-losses-divided-twice --json -");
  EXPECT_NEAR(outcome.first_case()["cause"]["factor"], 0.25, 1e-9);
}

TEST(CommandLine, RealImagesPass) {
  if (!std::filesystem::exists(kFashionMnist)) GTEST_SKIP() << "install dataset-fashion-mnist";
  const Exited outcome = run(std::string("check vgg16/data-parallel --json - --data '") + kFashionMnist + "'");
  EXPECT_EQ(outcome.status, 0) << outcome.out;
  EXPECT_EQ(outcome.first_case()["settings"]["data"], kFashionMnist);
}

TEST(CommandLine, BenchTimesOnlyWhatPasses) {
  const nlohmann::json cases =
      nlohmann::json::parse(run("bench ensemble/vmap ensemble/reference --json -").out)["cases"];
  ASSERT_EQ(cases.size(), 2);
  EXPECT_GT(cases[0]["speed"]["samples_per_second"], 0);
  EXPECT_EQ(cases[1]["speed"]["speedup"], 1);

  const Exited broken = run("bench ensemble/vmap --fault members-averaged --json -");
  EXPECT_EQ(broken.status, 1);
  EXPECT_FALSE(broken.first_case().contains("speed"));
}

}  // namespace
}  // namespace lockstep
