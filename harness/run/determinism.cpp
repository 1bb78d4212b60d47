#include "harness/run/determinism.hpp"

#include <cstdlib>

namespace lockstep {

Determinism::Flags Determinism::Flags::current() {
  const at::Context& context = at::globalContext();
  return {.deterministic = context.deterministicAlgorithms(),
          .warn_only = context.deterministicAlgorithmsWarnOnly(),
          .fill_empty = context.deterministicFillUninitializedMemory(),
          .cudnn_deterministic = context.deterministicCuDNN(),
          .cudnn_benchmark = context.benchmarkCuDNN(),
          .cudnn_tf32 = context.allowTF32CuDNN(),
          .cublas_tf32 = context.allowTF32CuBLAS()};
}

void Determinism::Flags::apply() const {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(deterministic, warn_only);
  context.setDeterministicFillUninitializedMemory(fill_empty);
  context.setDeterministicCuDNN(cudnn_deterministic);
  context.setBenchmarkCuDNN(cudnn_benchmark);
  context.setAllowTF32CuDNN(cudnn_tf32);
  context.setAllowTF32CuBLAS(cublas_tf32);
}

Determinism::Determinism() {
  // cuBLAS repeats only with a fixed workspace. It reads this once, so it is set for good.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0);
  Flags{.deterministic = true, .warn_only = true, .cudnn_deterministic = true}.apply();
}

Determinism::~Determinism() { before_.apply(); }

void Determinism::process(const c10::Warning& warning) {
  const std::scoped_lock lock(mutex_);
  const std::string& text = warning.msg();
  const std::size_t end = text.find(" does not have a deterministic implementation");
  if (end == std::string::npos) {
    warnings_.insert(text);
  } else {
    exceptions_.insert(text.substr(0, end));
  }
}

}  // namespace lockstep
