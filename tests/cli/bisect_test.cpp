// `bisect` on C++ trainings, whose commits choose a variant of a program that is already built.
#include <regex>

#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

/// Commits each variant as the file `variant`, with the tags v0, v1 and so on, and then runs `bisect`.
Exited bisect(const std::string& variants, const std::string& arguments) {
  return Shell("git init -q && n=0 && for v in " + variants +
               "; do echo $v >variant && git add variant && "
               "git -c user.name=test -c user.email=test@example.com commit -q --allow-empty -m \"change $n\" && "
               "git tag v$n && n=$((n + 1)); done && ./lockstep bisect " +
               arguments)
      .wait();
}

std::string program() {
  return std::string(" --build 'cp variant built' '") + kLoopsFolder + "/language_model $(cat built)'";
}

/// Answers as the recorder does when it is asked for its timing, with steps of as many seconds as the variant says.
constexpr const char* kTimed =
    R"sh( --speed 'test $(cat variant) != crash && echo "{\"ends\": [0, $(cat variant)]}" >"$(printenv LOCKSTEP_RUN | sed "s/.*\"timing\":\"\([^\"]*\).*/\1/")"')sh";

TEST(Bisect, FindsTheBugInACppProgramAfterAHarmlessSpeedUp) {
  const Exited outcome = bisect("plain fast broken broken", "--good v0" + program());
  EXPECT_EQ(outcome.status, 1) << outcome.err;
  EXPECT_TRUE(std::regex_search(outcome.out, std::regex("The first commit that diverges from v0 is \\w+ change 2\n")))
      << outcome.out;
  EXPECT_SAYS(outcome.out, "in the backward pass of lstm");
}

TEST(Bisect, FindsTheFirstSlowCommitWhereverItIs) {
  for (int planted = 1; planted < 8; ++planted) {
    std::string variants;
    for (int commit = 0; commit < 8; ++commit) variants += commit < planted ? " 1.0" + std::to_string(commit) : " 1.3";
    const Exited outcome = bisect(variants, std::string("--good v0") + kTimed);
    EXPECT_EQ(outcome.status, 1) << outcome.err;
    EXPECT_TRUE(outcome.out.ends_with(" change " + std::to_string(planted) + "\n")) << outcome.out;
  }
}

TEST(Bisect, SaysWhatItPassedOver) {
  const Exited before = bisect("1 1 crash 2 crash", std::string("--good v0") + kTimed);
  EXPECT_EQ(before.status, 1) << before.err;
  EXPECT_SAYS(before.out, "change 3\nIt may have begun in");
  EXPECT_EQ(bisect("1 1 crash", std::string("--good v0") + kTimed).status, 3);
}

TEST(Bisect, FindsNothingWhereNothingChanged) {
  const Exited outcome = bisect("1 2 1", std::string("--good v0 --json -") + kTimed);
  EXPECT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_TRUE(nlohmann::json::parse(outcome.out).at("commit").is_null());
}

/// Runs the script in a new repository, with `add FILE TEXT` to commit, and then `bisect` for a slowdown.
Exited bisect_after(const std::string& script, const std::string& flags = "") {
  return Shell(
             "lockstep=$PWD/lockstep; export EMAIL=test@example.com GIT_AUTHOR_NAME=test GIT_COMMITTER_NAME=test; "
             "add() { echo $2 >$1 && git add $1 && git commit -qm \"$1 is $2\"; }; git init -qb main && " +
             script + " && \"$lockstep\" bisect --good good" + flags + kTimed)
      .wait();
}

TEST(Bisect, HoldsABranchThatForkedEarlierToItsFork) {
  const std::string forked =
      "add variant 3 && git branch side && add variant 1 && git tag good && add other 1 && git checkout -q side && "
      "add a 1 && add a 2 && add a 3 && add a 4 && add a 5 && ";
  const std::string merged = "git checkout -q main && git merge -q --no-edit side";
  EXPECT_TRUE(bisect_after(forked + merged + " && add variant 2").out.ends_with(" variant is 2\n"));
  EXPECT_TRUE(
      bisect_after(forked + "add variant 30 && add a 6 && " + merged + " -Xtheirs").out.ends_with(" variant is 30\n"));
}

TEST(Bisect, FetchesWhatAPartialCloneLacksOrRefuses) {
  const std::string cloned =
      "add variant 1 && git tag good && add variant 2 && add variant 3 && git config uploadpack.allowFilter true && "
      "git clone -q --filter=blob:none \"file://$PWD\" clone && cd clone";
  EXPECT_TRUE(bisect_after(cloned).out.ends_with(" variant is 2\n"));
  const Exited refused = bisect_after(cloned + " && rm -rf ../.git");
  EXPECT_EQ(refused.status, 2);
  EXPECT_SAYS(refused.err, "this partial clone lacks files");
}

TEST(Bisect, FindsASubmoduleBesideTheOrigin) {
  const std::string cloned =
      "git init -qb main part && (cd part && add file 1) && git init -qb main whole && cd whole && "
      "git -c protocol.file.allow=always submodule --quiet add ../part && add variant 1 && git tag good && "
      "add variant 2 && add variant 3 && mkdir -p ../far/away && git clone -q . ../far/away/clone && cd "
      "../far/away/clone";
  const Exited outcome = bisect_after(cloned, " --build 'git -c protocol.file.allow=always submodule update --init'");
  EXPECT_TRUE(outcome.out.ends_with(" variant is 2\n")) << outcome.err;
}

TEST(Bisect, TimesACaseThroughBench) {
  const Exited outcome =
      Shell(
          R"(LOCKSTEP_RUN='{"timing": "t.json"}' ./lockstep bench canary-bf16-sgd/resume --no-history >log && cat t.json)")
          .wait();
  ASSERT_EQ(outcome.status, 0) << outcome.err;
  EXPECT_GT(nlohmann::json::parse(outcome.out)["ends"][1], 0);
}

TEST(Bisect, NamesWhatIsWrongWithItsCommits) {
  EXPECT_SAYS(bisect("1 2", "--good v7 true").err, "--good v7 is no commit");
  EXPECT_SAYS(bisect("1 2", "--good v1 --bad v0 true").err, "must be an ancestor");
  EXPECT_SAYS(bisect("1 2", "--good v1 true").err, "are the same commit");
  EXPECT_SAYS(bisect("1 2", "--good v0 --build false true").err, "the build of the commit");
  EXPECT_SAYS(run("bisect --good v0 true").err, "must be run in a git checkout");
}

}  // namespace
}  // namespace lockstep
