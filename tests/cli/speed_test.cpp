#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

/// A shell command that writes h.csv: ten nights of ensemble/kernel on the machine m at one rate, and some at another.
std::string nights_at(const std::string& rate, int later = 0, const std::string& later_rate = "") {
  std::string rows = "time,commit,name,machine,samples_per_second\n";
  for (int day = 10; day < 20 + later; ++day) {
    const std::string date = std::to_string(day);
    rows.append("2020-01-")
        .append(date)
        .append(",c")
        .append(date)
        .append(",ensemble/kernel,m,")
        .append(day < 20 ? rate : later_rate) += '\n';
  }
  return "printf '" + rows + "' >h.csv && ";
}

TEST(Bench, LogsAndExportsEachSeriesWithItsSettingsAndMemory) {
  const Shell bench(
      "./lockstep bench ensemble/kernel --batch 32 --seed 1 --scale-members 1024 --commit =c --export e.json --json -");
  const nlohmann::json result = bench.wait().first_case();
  // The weights, two moments and gradients, in float32.
  EXPECT_GE(result["scaling"][0]["peak_bytes"], 1024 * 3 * 4 * 4);
  EXPECT_LT(result["speed"]["peak_bytes"], 1024 * 3 * 4 * 4);
  EXPECT_GT(result["speed"]["deterministic_ratio"], 0);
  const std::string history = bench.folder.read("results/history.csv");
  EXPECT_EQ(std::ranges::count(history, '\n'), 3);
  EXPECT_SAYS(history, ",'=c,ensemble/kernel --seed 1,");
  EXPECT_SAYS(history, ",ensemble/kernel --members 1024 --seed 1,");

  const nlohmann::json exported = nlohmann::json::parse(bench.folder.read("e.json"));
  EXPECT_TRUE(exported["context"]["caches"].is_array());
  ASSERT_EQ(exported["benchmarks"].size(), 2);
  EXPECT_EQ(exported["benchmarks"][1]["real_time"], 1e9 / result["speed"]["samples_per_second"].get<double>());
}

TEST(SlowBench, LeavesOutTheNumbersOfReplicasThatACaseCannotHave) {
  const Exited outcome = run("bench moe/fsdp+ddp moe/pipeline --scale-replicas 2,5 --json -");
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  const nlohmann::json cases = nlohmann::json::parse(outcome.out)["cases"];
  ASSERT_EQ(cases.size(), 2);
  for (const nlohmann::json& one : cases) EXPECT_GT(one.at("speed").at("samples_per_second"), 0);
  EXPECT_SAYS(cases[1]["notes"].dump(), "moe/pipeline --replicas 5 was not timed");
}

TEST(Bench, RefusesAHistoryThatItCouldNotAddToBeforeAnyWork) {
  const Shell bench("echo notes >h.csv && ./lockstep bench ensemble/kernel --history h.csv");
  const Exited outcome = bench.wait();
  EXPECT_EQ(outcome.out, "");
  EXPECT_SAYS(outcome.err, "h.csv: its header has no column");
  EXPECT_EQ(bench.folder.read("h.csv"), "notes\n");
  EXPECT_SAYS(run("history h.csv --json h.csv").err, "--json h.csv would overwrite the history");
}

TEST(HistoryVerb, FailsOnASlowdownUntilItIsAccepted) {
  const std::string slower = nights_at("100", 4, "80");
  const Exited alarm = Shell(slower + "./lockstep history h.csv --json -").wait();
  EXPECT_EQ(alarm.status, 1);
  const nlohmann::json change = nlohmann::json::parse(alarm.out)["changes"][0];
  EXPECT_EQ(change["commit"], "c20");
  EXPECT_NEAR(change["ratio"], 0.8, 1e-9);

  const Exited accepted =
      Shell(slower + "./lockstep history h.csv --accept ensemble '=safer' >&2 && ./lockstep history h.csv").wait();
  EXPECT_EQ(accepted.status, 0);
  EXPECT_SAYS(accepted.out, "Accepted: =safer");
  EXPECT_SAYS(Shell(slower + "./lockstep history h.csv --accept vgg16 why").wait().err,
              "matches no series with a slowdown");
}

// No speed is assumed but that a step takes between a picosecond and an hour.
TEST(Nightly, FailsOnTheNightOfASlowdownAndOnlyThen) {
  const std::string nightly = std::string("LOCKSTEP_PROGRAM=./lockstep '") + kSourceFolder +
                              "/ci/nightly' --no-sweep --out out --history h.csv ensemble/kernel -- --machine m";
  const Shell slower(nights_at("1e15") + nightly);
  EXPECT_EQ(slower.wait().status, 1);
  EXPECT_SAYS(slower.folder.read("out/summary.md"), "100.0% slower since");
  const Shell no_slower(nights_at("0.001") + nightly);
  EXPECT_EQ(no_slower.wait().status, 0);
  EXPECT_SAYS(no_slower.folder.read("out/report.html"), "ensemble/reference");
}

TEST(Report, MapsTheStepsAfterADivergenceWithoutChangingIt) {
  const std::string faulty = "check ensemble/vmap --fault stack-not-written-back";
  const nlohmann::json result = run(faulty + " --json -").first_case();
  EXPECT_EQ(result["map"]["steps"], (std::vector{0, 1, 2, 3, 4}));
  EXPECT_EQ(result["losses"]["candidate"].size(), 5);
  EXPECT_EQ(run(faulty + " --html page.html").out, run(faulty).out);
}

TEST(Report, OpensInABrowserWithNamesAsText) {
  if (Shell("command -v chromium-headless-shell").wait().status != 0) GTEST_SKIP() << "install chromium-headless-shell";
  const Exited outcome = Shell(std::string("traces='") + kSourceFolder +
                               R"(/tests/fixtures/traces-v1/flow' && ln -s "$traces/four-replicas" '<img src=x>' &&
            { ./lockstep compare "$traces/one-device" '<img src=x>' --html page.html >&2; } ;
            chromium-headless-shell --no-sandbox --user-data-dir=profile --host-resolver-rules='MAP * ~NOTFOUND' \
              --enable-logging=stderr --dump-dom "file://$PWD/page.html")")
                             .wait();
  EXPECT_SAYS(outcome.out, "<h3>&lt;img src=x&gt; <span class=\"chip diverged\">");
  EXPECT_SAYS(outcome.out, "<td class=\"parts first\"");
  EXPECT_EQ(outcome.err.find(":CONSOLE"), std::string::npos) << outcome.err;  // a bad path, or anything fetched
}

}  // namespace
}  // namespace lockstep
