#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

/// Runs ctest over a stand-in for the program, which lists one case and prints what it is then given.
std::string ctest_with(int gpus, const std::string& variables) {
  const ScratchFolder folder;
  folder.write("program", R"(#!/bin/sh
[ "$1" = list ] || { echo "$*;$CTEST_RESOURCE_GROUP_0_GPUS;$CTEST_RESOURCE_GROUP_1_GPUS;"; exit; }
echo '{"faults": [], "harmless": [], "gpus": )" +
                              std::to_string(gpus) + R"(,
       "cases": [{"name": "a/b", "needs": {"gpu": false, "replicas": true, "ranks": true}}]}')");
  std::filesystem::permissions(folder.path() / "program", std::filesystem::perms::owner_all);
  const std::string path = folder.path();
  folder.write("CTestTestfile.cmake", "subdirs(tests)");
  folder.write("tests/CTestTestfile.cmake",
               "set(program [[" + path + "/program]])\nset(with_cuda 1)\nset(resource_file [[" + path +
                   "/gpus.json]])\ninclude([[" + kSourceFolder + "/cmake/add_listed_tests.cmake]])");
  return Shell(variables + " '" + kCtest + "' -V --test-dir '" + path + "'").wait().out;
}

TEST(Discovery, ReplicasGetWholeGpusFromTheGeneratedResourceFile) {
  const std::string log = ctest_with(2, "LOCKSTEP_REQUIRE_GPU=1");
  EXPECT_SAYS(log, "check a/b;;;");
  EXPECT_SAYS(log, "check a/b --device cuda --if-available --require *;id:0,slots:4;id:1,slots:4;");
  EXPECT_SAYS(log, "check a/b --replicas 1 --device cuda --if-available --require *;id:0,slots:1;;");
}

TEST(Discovery, WithNoGpuTheTestsStillRunSoThatTheyCanSkipOrFail) {
  EXPECT_SAYS(ctest_with(0, "LOCKSTEP_REQUIRE_GPU="), "check a/b --device cuda --if-available;;;");
}

TEST(Discovery, AProgramWithNoCaseFailsATest) {
  const ScratchFolder folder;
  folder.write("program", R"(#!/bin/sh
[ "$1" = list ] && echo '{"faults": [], "harmless": [], "gpus": 0, "cases": []}')");
  std::filesystem::permissions(folder.path() / "program", std::filesystem::perms::owner_all);
  const std::string path = folder.path();
  folder.write("CTestTestfile.cmake", "set(program [[" + path + "/program]])\ninclude([[" + kSourceFolder +
                                          "/cmake/add_listed_tests.cmake]])");
  EXPECT_SAYS(Shell(std::string("'") + kCtest + "' --test-dir '" + path + "'").wait().out, "has-cases (Failed)");
}

}  // namespace
}  // namespace lockstep
