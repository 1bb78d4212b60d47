// Mistakes in a CI job, none of which may end in exit 0 or leave a green file.

#include <fmt/format.h>

#include <csignal>
#include <thread>

#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

const std::string kRecordBoth =
    "./lockstep record ensemble/reference --out a >&2 && ./lockstep record ensemble/vmap --out b >&2 && ";
const std::string kOutputs = " --json r.json --junit r.xml --html r.html";
const std::string kGreenRun = "./lockstep check ensemble/vmap --steps 1" + kOutputs + " >&2 && ";

std::string files_left(const Shell& shell) {
  std::string names;
  for (const auto& file : fs::directory_iterator(shell.folder.path())) {
    if (file.path().filename().string().starts_with("r.")) names += file.path().filename().string() + " ";
  }
  return names;
}

void wait_until(const std::function<bool()>& condition) {
  for (int tries = 0; tries < 6000 && !condition(); ++tries) std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

TEST(FalseGreens, AKilledRecordingIsUnfinished) {
  const Shell killed("exec ./lockstep record ensemble/vmap --steps 100000 --out b");
  wait_until([&] { return fs::exists(killed.folder.path() / "b/step-000002.safetensors"); });
  kill(killed.pid, SIGKILL);
  killed.wait();
  const Exited outcome = Shell("./lockstep record ensemble/reference --steps 1 --out a >&2 && ./lockstep compare a '" +
                               (killed.folder.path() / "b").string() + "'")
                             .wait();
  EXPECT_EQ(outcome.status, 3);
  EXPECT_SAYS(outcome.out, "is unfinished");
}

TEST(FalseGreens, ARecordingThatFilledTheDiskIsUnfinished) {
  // The last step's file cannot be made.
  const Exited outcome =
      Shell(
          "./lockstep record ensemble/reference --steps 1 --out a >&2; ./lockstep record ensemble/vmap --steps 900 "
          "--out b & "
          "until [ -e b/initial.safetensors ]; do sleep 0.001; done; mkdir -p b/step-000899.safetensors/full; "
          "wait $! || ./lockstep compare a b")
          .wait();
  EXPECT_EQ(outcome.status, 3) << outcome.err;
  EXPECT_SAYS(outcome.out, "stopped after 899 of 900 steps");
}

TEST(FalseGreens, ATraceIsNotComparedWithItself) {
  for (const char* spelling : {"a", "./a/", "b/../a", "link", "\"$PWD/a\""}) {
    const Exited outcome = Shell(kRecordBoth + "ln -s a link && ./lockstep compare a " + spelling).wait();
    EXPECT_EQ(outcome.status, 2) << spelling;
    EXPECT_SAYS(outcome.err, "are the same folder");
  }
}

TEST(FalseGreens, AFollowerOfAnotherLeaderIsAMixUp) {
  const Exited outcome =
      Shell(
          "./lockstep record ensemble/vmap --out old --seed 1 && ./lockstep record ensemble/vmap --out new && "
          "./lockstep record ensemble/vmap --follow old --out plain && ./lockstep compare plain new")
          .wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_SAYS(outcome.err, "plain followed another run than new");
}

TEST(FalseGreens, TheWholeMethodIsNotLostToAMixUpOrAPartialCopy) {
  const Shell recorded(
      "./lockstep record ensemble/amp-bf16 --members 2 --all-runs --out fast && ./lockstep record ensemble/reference "
      "--follow fast --out plain");
  ASSERT_EQ(recorded.wait().status, 0);
  for (const auto& [command, status] : std::vector<std::pair<std::string, int>>{
           {"./lockstep compare plain fast", 0},
           {"./lockstep compare fast plain", 2},
           {"./lockstep record ensemble/vmap --follow plain --out other", 2},
           {"./lockstep record ensemble/reference --follow fast --out fast/float64 --overwrite", 2},
           {"rm fast/float64/trace.json && ./lockstep compare plain fast", 2},
           {"rm -r fast/float64 && ./lockstep compare plain fast", 3},
           {"rm -r fast/repeat-1 && ./lockstep compare plain fast", 3},
           {"rm -r plain/lowered && ./lockstep compare plain fast", 3},
           {"rm -r plain/float64 && ./lockstep compare plain fast", 3}}) {
    EXPECT_EQ(Shell("cp -r '" + recorded.folder.path().string() + "'/[fp]* . && " + command).wait().status, status)
        << command;
  }
}

TEST(FalseGreens, AnErrorOrATypoLeavesNoEarlierResult) {
  for (const char* mistake :
       {"check ensemble/vmpa", "check --stesp 3", "chekc", "check --data nowhere", "compare a b", "check --steps 0",
        "check --known-failure no-reason", "upgrade --from nowhere --to nowhere", "history nowhere.csv"}) {
    const Shell shell(fmt::format("{}./lockstep {}{}", kGreenRun, mistake, kOutputs));
    EXPECT_EQ(shell.wait().status, 2) << mistake;
    EXPECT_EQ(files_left(shell), "") << mistake;
  }
}

TEST(FalseGreens, ATypoRemovesNoFileOfTheUsers) {
  const Shell shell("echo mine >r.json && ./lockstep check --stesp 3 --json r.json");
  EXPECT_EQ(shell.wait().status, 2);
  EXPECT_EQ(shell.folder.read("r.json"), "mine\n");
}

TEST(FalseGreens, AFailedSetUpLeavesNoEarlierResult) {
  const Shell shell(kGreenRun + "echo mine >mine.json && LOCKSTEP_TORCH=nowhere '" + kSourceFolder +
                    "/lockstep' check --json=r.json --junit r.xml --html r.html --export mine.json");
  EXPECT_SAYS(shell.wait().err, "nowhere is no version");
  EXPECT_EQ(files_left(shell), "");
  EXPECT_EQ(shell.folder.read("mine.json"), "mine\n");
}

TEST(FalseGreens, ATerminatedRunLeavesNoEarlierResult) {
  const Shell shell(kGreenRun + "timeout 5 ./lockstep check ensemble/vmap --steps 1000000" + kOutputs);
  EXPECT_EQ(shell.wait().status, 124);
  EXPECT_EQ(files_left(shell), "");
}

TEST(FalseGreens, AFullDiskLeavesNoHalfOfAResult) {
  // Under 1,024 bytes, OpenMP would leave its own file empty: see `remove_openmp_file`.
  const Shell shell("trap '' XFSZ && ulimit -f 2 && ./lockstep check ensemble/vmap --json r.json >/dev/null");
  const Exited outcome = shell.wait();
  EXPECT_EQ(outcome.status, 2);
  EXPECT_SAYS(outcome.err, "r.json");
  EXPECT_EQ(files_left(shell), "");
}

TEST(FalseGreens, ResultsAreWrittenThoughNobodyReadsTheOutput) {
  for (const char* closing : {" >&-", " | true", " >/dev/full"}) {
    const Shell shell(
        fmt::format("{}./lockstep check ensemble/vmap --fault members-averaged{}{}", kGreenRun, kOutputs, closing));
    shell.wait();
    EXPECT_SAYS(shell.folder.read("r.json"), "\"diverged\"") << closing;
    EXPECT_SAYS(shell.folder.read("r.xml"), "failures=\"1\"") << closing;
  }
}

TEST(FalseGreens, NoOutputOverwritesAnInputOrAnother) {
  for (const char* command : {"report r.json --html r.json", "report r.json --markdown ./link",
                              "report --history r.json --html r.json", "compare a b --json b/trace.json",
                              "compare a b --junit a/step-000001.safetensors", "compare a b --json x --junit ./x"}) {
    const Shell shell(kRecordBoth + kGreenRun + "ln -s r.json link && cat r.json a/* b/* >before && ./lockstep " +
                      command + "; echo $? && cat r.json a/* b/* | cmp - before");
    const Exited outcome = shell.wait();
    EXPECT_EQ(outcome.out, "2\n") << command;
    EXPECT_EQ(outcome.status, 0) << command;
  }
}

TEST(FalseGreens, OnlyVerbsThatTrainJoinAJob) {
  const std::string left_over = "WORLD_SIZE=2 RANK=1 MASTER_ADDR=127.0.0.1 MASTER_PORT=1 timeout 20 ./lockstep ";
  for (const std::string& verb : {std::string("compare a b"), std::string("list"), std::string("report r.json"),
                                  "history '" + std::string(kSourceFolder) + "/results/history.csv'"}) {
    const Exited outcome = Shell(fmt::format("{}{}{}{}", kRecordBoth, kGreenRun, left_over, verb)).wait();
    EXPECT_EQ(outcome.status, 0) << verb << outcome.err;
  }
}

TEST(FalseGreens, AJobOfOneIsNoJob) {
  const Exited outcome =
      Shell("WORLD_SIZE=1 RANK=0 MASTER_ADDR=127.0.0.1 MASTER_PORT=29417 ./lockstep check ensemble/ddp --json -")
          .wait();
  EXPECT_EQ(outcome.first_case()["settings"]["replicas"], 2);
}

TEST(FalseGreens, TooManyMembersAreRefusedBeforeAnyIsBuilt) {
  const Exited outcome = run("check vgg16/vmap --size full --members 16384");
  EXPECT_EQ(outcome.status, 2);
  EXPECT_LT(outcome.peak_kilobytes, run("list").peak_kilobytes + 200'000);
}

TEST(Advice, FollowsFromTheSetUp) {
  const auto advice = [](const std::string& arguments) {
    return run("check " + arguments + " --json -").first_case()["cause"]["advice"].get<std::string>();
  };
  const std::string one_device = advice("vgg16/amp-bf16 --fault autocast-cache-no-grad");
  EXPECT_EQ(one_device.find("DataParallel"), std::string::npos) << one_device;
  EXPECT_SAYS(one_device, "cache_enabled=False");
  const std::string no_autocast = advice("flow/data-parallel --fault replica-parameters-hidden");
  EXPECT_EQ(no_autocast.find("utocast"), std::string::npos) << no_autocast;
}

TEST(Advice, TracesUnderOneAutocastAreNotToldToUseIt) {
  const auto reason = [](const std::string& plain) {
    return Shell("./lockstep record " + plain +
                 " --out a >&2 && ./lockstep record vgg16-bn/amp-bf16+channels-last --out b >&2 && "
                 "./lockstep compare a b --json -")
        .wait()
        .first_case()["reason"]
        .get<std::string>();
  };
  EXPECT_SAYS(reason("vgg16-bn/reference"), "same autocast");
  EXPECT_EQ(reason("vgg16-bn/amp-bf16").find("same autocast"), std::string::npos);
}

TEST(Report, SaysWhichSideIsNotFinite) {
  EXPECT_SAYS(run("check transformer/amp-fp16 --fault overflow-poisons-momentum").out, "in the candidate");
}

TEST(Report, TracesStandApartFromTheScenarios) {
  const Shell shell(kRecordBoth + kGreenRun +
                    "./lockstep compare a b --json c.json && ./lockstep report r.json c.json");
  ASSERT_EQ(shell.wait().status, 0);
  EXPECT_SAYS(shell.folder.read("report.html"), "Verdicts on traces");
}

}  // namespace
}  // namespace lockstep
