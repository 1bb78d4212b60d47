// What the command line says of layers, and of how sharp a pass was.

#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

TEST(Layers, APassLeadsWithItsWorkingResolution) {
  const nlohmann::json result = run("check ensemble/amp-bf16 --json -").first_case();
  EXPECT_LE(result["working_resolution"], 0.03);
  EXPECT_EQ(result["working_precision"], "bfloat16");
  EXPECT_EQ(result["coarse"], false);
  EXPECT_SAYS(run("check ensemble/amp-bf16").out, "equivalent in bfloat16, down to an error of ");
}

TEST(Layers, ACoarsePassIsCalledSoByEveryPrinterAndStaysAPass) {
  const Shell shell(
      "./lockstep check ensemble/amp-bf16 --tolerance '*' 'grad/*' 0.5 why --html p.html --junit j.xml --json r.json "
      "&& "
      "./lockstep report r.json --markdown s.md");
  const Exited outcome = shell.wait();
  EXPECT_EQ(outcome.status, 0);
  EXPECT_SAYS(outcome.out, "but coarse");
  for (const char* file : {"p.html", "j.xml", "s.md"}) EXPECT_SAYS(shell.folder.read(file), "oarse");
}

TEST(Layers, MaxResolutionMakesACoarserPassInconclusive) {
  EXPECT_EQ(run("check ensemble/amp-bf16 --max-resolution 0.1").status, 0);
  const Exited outcome = run("bench ensemble/amp-bf16 --max-resolution 0.001 --no-history --json -");
  EXPECT_EQ(outcome.status, 3);
  for (const char* field : {"resolution", "working_resolution", "speed"})
    EXPECT_FALSE(outcome.first_case().contains(field));
  for (const std::string bad : {"0", "nan", "1%"})
    EXPECT_EQ(run("check ensemble/vmap --max-resolution " + bad).status, 2);
}

TEST(Layers, ADivergenceNamesItsLayerAndThePagePlotsTheDepths) {
  const Shell shell("./lockstep check transformer/amp-bf16 --fault gelu-tail-wrong-in-bf16 --html p.html --json -");
  const nlohmann::json result = shell.wait().first_case();
  EXPECT_EQ(result["first"]["layer"], "blocks.1.up");
  EXPECT_EQ(result["first"]["pass"], "backward");
  EXPECT_LT(result["first"]["cut"]["reference_error"], 0.005);
  EXPECT_EQ(result["first"]["worst_element"]["index"].size(), 3);
  EXPECT_GT(result["depths"].size(), 50);
  EXPECT_SAYS(shell.folder.read("p.html"), "<figure class=depths><svg");
}

TEST(Layers, PartialSumsThatCancelRaiseNoAlarm) {
  // The flow starts with outputs whose mean is zero, and so with biases whose gradients are.
  EXPECT_EQ(run("check flow/accumulate+amp-bf16 --steps 1").status, 0);
  for (const std::string mode : {"accumulate", "data-parallel", "ddp", "vmap+accumulate"})
    EXPECT_EQ(run("check --seed 12 ensemble/amp-bf16+" + mode).status, 0) << mode;
}

TEST(Layers, SynchronisedBatchNormRunsUnderAutocast) {
  EXPECT_LE(run("check vgg16-bn/ddp-sync-bn+amp-bf16 --steps 1 --json -").first_case()["working_resolution"], 0.04);
}

TEST(Layers, ALeaderThatHasLostItsCutsIsNoPass) {
  const Exited outcome =
      Shell(
          "./lockstep record ensemble/amp-bf16 --steps 1 --all-runs --out fast && ./lockstep record ensemble/reference "
          "--follow fast --out plain && ./lockstep compare plain fast && rm -r fast/cuts && ./lockstep compare plain "
          "fast")
          .wait();
  EXPECT_EQ(outcome.status, 3);
  EXPECT_SAYS(outcome.out, "fast/cuts is missing");
}

}  // namespace
}  // namespace lockstep
