// Shows the simulated devices to lockstep.

#include <c10/core/StreamGuard.h>

#include "harness/torch/gpu/gpu.hpp"
#include "tests/simulated_gpu/devices.hpp"
#include "tests/simulated_gpu/graph.hpp"
#include "tests/simulated_gpu/memory.hpp"

namespace lockstep::simulated {
namespace {

class SimulatedRuntime final : public gpu::Runtime {
 public:
  [[nodiscard]] std::int64_t count() const override { return device_count(); }
  [[nodiscard]] std::string why_none() const override { return "LOCKSTEP_SIMULATED_GPUS is 0"; }
  [[nodiscard]] bool simulated() const override { return true; }
  [[nodiscard]] Named<std::string> describe() const override { return {{"simulated_gpus", std::to_string(count())}}; }
  [[nodiscard]] std::string identity(at::Device device) const override { return resolved(device).str(); }

  [[nodiscard]] std::int64_t allocated(at::Device device) const override { return Ledger::of(device).held(); }
  [[nodiscard]] std::int64_t peak(at::Device device) const override { return Ledger::of(device).peak(); }
  void reset_peak(at::Device device) const override { Ledger::of(device).reset_peak(); }

  [[nodiscard]] Work capture(at::Device device, const Work& warm_up, const Work& work) const override {
    const c10::StreamGuard on_side_stream(side_stream(device));
    warm_up();
    return capture_graph(work);
  }
};

const SimulatedRuntime kRuntime;
const bool kIsInstalled = (gpu::replace_runtime(kRuntime), true);

}  // namespace
}  // namespace lockstep::simulated
