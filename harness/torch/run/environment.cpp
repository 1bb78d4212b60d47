#include "harness/torch/run/environment.hpp"

#include <ATen/Parallel.h>
#include <torch/version.h>

#include "harness/core/system/machine.hpp"
#include "harness/torch/gpu/gpu.hpp"

namespace lockstep {

Named<std::string> describe_environment() {
  Named<std::string> facts = describe_machine();
  facts.merge({{"threads", std::to_string(at::get_num_threads())}, {"libtorch", TORCH_VERSION}});
  if (gpu::count() > 0) facts.merge(gpu::runtime().describe());
  return facts;
}

}  // namespace lockstep
