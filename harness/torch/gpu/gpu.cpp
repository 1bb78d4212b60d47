#include "harness/torch/gpu/gpu.hpp"

#include <stdexcept>

#include "harness/torch/gpu/cuda_runtime.hpp"

namespace lockstep::gpu {
namespace {

const Runtime*& current() {
  static const Runtime* chosen = cuda_runtime();
  return chosen;
}

}  // namespace

const Runtime& runtime() {
  if (current() == nullptr) throw std::logic_error(why_none());
  return *current();
}

void replace_runtime(const Runtime& other) { current() = &other; }

std::int64_t count() { return current() != nullptr ? current()->count() : 0; }

std::string why_none() { return current() != nullptr ? current()->why_none() : "this build of lockstep has no CUDA"; }

bool simulated() { return current() != nullptr && current()->simulated(); }

}  // namespace lockstep::gpu
