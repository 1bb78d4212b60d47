// The scripts that set a GPU runner up and use it, over stand-ins for the machine and the program.

#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

void write_script(const ScratchFolder& folder, const std::string& name, const std::string& text) {
  folder.write(name, "#!/usr/bin/env bash\n" + text);
  std::filesystem::permissions(folder.path() / name, std::filesystem::perms::owner_all);
}

/// What the launcher asks conda to install, on a machine with that driver and GPU.
std::string conda_packages_for(const std::string& driver, const std::string& capability) {
  const ScratchFolder folder;
  write_script(folder, "nvidia-smi",
               "case $1 in -L) echo GPU 0;; --query*) echo " + capability +
                   ";; *) echo '| Driver Version: 1.2  CUDA Version: " + driver + " |';; esac");
  write_script(folder, "micromamba", R"(if [[ $1 == search ]]; then
    printf '"build": "cuda%s_mkl_h0_1",\n' 126 129 130 132
  else echo "$@" >&2 && mkdir "$5"; fi)");
  const std::string path = folder.path();
  return Shell("PATH='" + path +
               "':$PATH LOCKSTEP_CACHE=cache CONDA_OVERRIDE_CUDA= bash -c 'source \"$0\" && use_conda' '" +
               kSourceFolder + "/ci/environment.sh'")
      .wait()
      .err;
}

TEST(Launcher, TakesACudaThatTheDriverAndTheGpuSupportWithItsOwnNvcc) {
  EXPECT_SAYS(conda_packages_for("13.0", "9.0"), "=cuda132_mkl* cuda-version=13.2 cuda-nvcc");
  EXPECT_SAYS(conda_packages_for("12.4", "9.0"), "=cuda129_mkl* cuda-version=12.9 cuda-nvcc");
  EXPECT_SAYS(conda_packages_for("13.0", "7.0"), "=cuda129_mkl* cuda-version=12.9 cuda-nvcc");
  EXPECT_SAYS(conda_packages_for("11.8", "8.0"), "for CUDA 11 or older");
}

/// A build whose program notes each call in `calls`. A call that is a line of `fatal` kills ci/gpu, one that is a line
/// of `slow` hangs, and one that is a line of `wrong` fails.
class GpuRunner : public testing::Test {
 protected:
  GpuRunner() {
    write_script(build, "program", R"sh(cd "$(dirname "$0")"
      [[ $1 == list ]] && exec cat listing
      call="$1 $2"
      echo "$call" >>calls
      grep -qsxF "$call" fatal && rm fatal && kill -KILL 0
      grep -qsxF "$call" slow && exec sleep 600
      while [[ $# -gt 0 && $1 != --json ]]; do shift; done
      [[ -z $2 ]] || echo "{\"version\": 1, \"cases\": [{\"name\": \"${call#* }\"}]}" >"$2"
      ! grep -qsxF "$call" wrong)sh");
    const nlohmann::json needs{{"gpu", false}, {"replicas", false}, {"ranks", false}};
    nlohmann::json listing{{"gpus", 0}, {"harmless", nlohmann::json::array()}};
    for (const char* name : {"a/b+c", "ensemble/vmap", "flow/data-parallel"})
      listing["cases"].push_back({{"name", name}, {"needs", needs}});
    listing["faults"].push_back({{"name", "slip"}, {"case", "ensemble/vmap"}, {"needs", needs}});
    build.write("listing", listing.dump());
    build.write("CTestTestfile.cmake", "set(program [[" + build.path().string() +
                                           "/program]])\nset(with_cuda 1)\ninclude([[" + kSourceFolder +
                                           "/cmake/add_listed_tests.cmake]])");
  }

  /// In a process group of its own, and one test at a time.
  int run_gpu(const std::string& arguments) const {
    return Shell("cd '" + build.path().string() + "' && PATH=$(dirname '" + kCtest +
                 "'):$PATH OMP_NUM_THREADS=1 LOCKSTEP_PROGRAM=$PWD/program setsid -w '" + kSourceFolder +
                 "/ci/gpu' --out out " + arguments)
        .wait()
        .status;
  }

  [[nodiscard]] std::string calls() const { return build.read("calls"); }
  [[nodiscard]] std::size_t calls_of(const std::string& call) const {
    const std::string all = calls();
    std::size_t count = 0;
    for (std::size_t at = 0; (at = all.find(call + "\n", at)) != std::string::npos; ++at) ++count;
    return count;
  }

  ScratchFolder build;
};

TEST_F(GpuRunner, DoesTheFoundingCasesAndTheirThroughputFirstAndNothingTwice) {
  run_gpu("");
  EXPECT_LT(calls().find("check flow/data-parallel"), calls().find("selftest slip"));
  EXPECT_LT(calls().find("selftest slip"), calls().find("bench ensemble/vmap"));
  EXPECT_LT(calls().find("bench flow/data-parallel"), calls().find("check a/b+c"));
  EXPECT_LT(calls().find("check a/b+c"), calls().find("bench a/b+c"));
  EXPECT_EQ(calls_of("check ensemble/vmap"), 2);  // on the GPU, and last on the CPU
  EXPECT_SAYS(build.read("out/summary.txt"), "cases: 3 passed, 0 failed, 0 skipped, in");
}

TEST_F(GpuRunner, KeepsWhatCameBeforeAKillAndGoesOnFromThere) {
  build.write("fatal", "bench resnet50/data-parallel\n");
  EXPECT_NE(run_gpu("founding throughput cases"), 0);
  EXPECT_SAYS(build.read("out/summary.txt"), "throughput: 3 passed, 0 failed, 0 skipped, unfinished");
  EXPECT_SAYS(build.read("out/cases.xml"), "errors=\"1\"");
  EXPECT_EQ(nlohmann::json::parse(build.read("out/bench.json"))["cases"].size(), 3);

  std::filesystem::remove_all(build.path() / "out");
  EXPECT_EQ(run_gpu("founding throughput cases"), 0);
  EXPECT_EQ(calls_of("check ensemble/vmap"), 1);
  EXPECT_EQ(calls_of("bench ensemble/vmap"), 1);
  EXPECT_EQ(nlohmann::json::parse(build.read("out/bench.json"))["cases"].size(), 5);
}

TEST_F(GpuRunner, IsUnfinishedWhenItsTimeIsUp) {
  build.write("slow", "check a/b+c\n");
  EXPECT_EQ(run_gpu("--seconds 3 cases"), 3);
  build.write("slow", "");
  EXPECT_EQ(run_gpu("cases"), 0);
}

TEST_F(GpuRunner, NeverShowsAFinishedCallsResultsAgain) {
  EXPECT_EQ(run_gpu("cases"), 0);
  build.write("wrong", "check a/b+c\n");
  EXPECT_EQ(run_gpu("cases"), 1);
  EXPECT_SAYS(build.read("out/summary.txt"), "failed: gpu/case/a/b+c");
  EXPECT_SAYS(build.read("out/cases.xml"), "failures=\"1\"");
}

}  // namespace
}  // namespace lockstep
