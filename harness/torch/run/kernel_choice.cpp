#include "harness/torch/run/kernel_choice.hpp"

#include <malloc.h>

#include <cstdlib>

namespace lockstep {
namespace {

// Each follows the operator's name in a warning.
constexpr std::string_view kHasNone = " does not have a deterministic implementation";
constexpr std::string_view kOnlyIfStrict = " defaults to a non-deterministic algorithm";

}  // namespace

KernelChoice::Flags KernelChoice::Flags::current() {
  const at::Context& context = at::globalContext();
  return {.deterministic = context.deterministicAlgorithms(),
          .warn_only = context.deterministicAlgorithmsWarnOnly(),
          .fill_empty = context.deterministicFillUninitializedMemory(),
          .cudnn_deterministic = context.deterministicCuDNN(),
          .cudnn_benchmark = context.benchmarkCuDNN()};
}

void KernelChoice::Flags::apply() const {
  at::Context& context = at::globalContext();
  context.setDeterministicAlgorithms(deterministic, warn_only);
  context.setDeterministicFillUninitializedMemory(fill_empty);
  context.setDeterministicCuDNN(cudnn_deterministic);
  context.setBenchmarkCuDNN(cudnn_benchmark);
}

Production::Production() : KernelChoice({.cudnn_benchmark = true}) {
  // Left alone, glibc hands a step's tensors back to the kernel and faults them in again, more or less by chance.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);  // the most that it allows
  mallopt(M_TRIM_THRESHOLD, 1 << 30);
}

void Determinism::prepare_process() { setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*replace=*/0); }

void Determinism::process(const c10::Warning& warning) {
  const std::scoped_lock lock(mutex_);
  const std::string& text = warning.msg();
  const bool alert = text.find(kHasNone) != std::string::npos || text.find(kOnlyIfStrict) != std::string::npos;
  (alert ? alerts_ : warnings_).insert(text);
}

std::vector<std::string> Determinism::exceptions() const { return named_before(kHasNone); }

std::vector<std::string> Determinism::only_if_strict() const { return named_before(kOnlyIfStrict); }

std::vector<std::string> Determinism::named_before(std::string_view phrase) const {
  std::vector<std::string> names;
  for (const std::string& text : alerts_) {
    if (const std::size_t end = text.find(phrase); end != std::string::npos) names.push_back(text.substr(0, end));
  }
  return names;
}

}  // namespace lockstep
