// The ranks' devices exchange their tensors' twins over Gloo.

#include <ATen/ATen.h>
#include <unistd.h>

#include <map>

#include "harness/torch/distributed/gpu_transport.hpp"
#include "tests/simulated_gpu/devices.hpp"
#include "tests/simulated_gpu/graph.hpp"
#include "tests/simulated_gpu/memory.hpp"

namespace lockstep::simulated {
namespace {

using Work = c10::intrusive_ptr<c10d::Work>;

class Done final : public c10d::Work {
 public:
  explicit Done(std::vector<at::Tensor> results) : results_(std::move(results)) { finish(); }

  std::vector<at::Tensor> result() override { return results_; }
  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    auto future = c10::make_intrusive<c10::ivalue::Future>(c10::ListType::ofTensors());
    future->markCompleted(results_);
    return future;
  }

 private:
  std::vector<at::Tensor> results_;
};

class DeviceBackend final : public c10d::Backend {
 public:
  explicit DeviceBackend(const GpuTransport::Rank& rank)
      : c10d::Backend(rank.gloo->getRank(), rank.gloo->getSize()), gloo_(rank.gloo), as_nccl_(rank.own_gpus) {
    const BelowEverything plain;
    at::Tensor own = at::full({1}, getpid(), at::kLong);
    processes_ = at::empty({getSize()}, at::kLong);
    gloo_->_allgather_base(processes_, own)->wait();
  }

  // NOLINTNEXTLINE(readability-const-return-type): as c10d declares it
  [[nodiscard]] const std::string getBackendName() const override { return "simulated"; }

  Work broadcast(std::vector<at::Tensor>& tensors, const c10d::BroadcastOptions& options) override {
    return carry(tensors, [&](auto& twins) { return gloo_->broadcast(twins, options); });
  }
  Work allreduce(std::vector<at::Tensor>& tensors, const c10d::AllreduceOptions& options) override {
    return carry(tensors, [&](auto& twins) { return gloo_->allreduce(twins, options); });
  }
  Work _allgather_base(at::Tensor& whole, at::Tensor& part, const c10d::AllgatherOptions& options) override {
    return carry({whole, part}, [&](auto& twins) { return gloo_->_allgather_base(twins[0], twins[1], options); });
  }
  Work _reduce_scatter_base(at::Tensor& part, at::Tensor& whole, const c10d::ReduceScatterOptions& options) override {
    return carry({part, whole}, [&](auto& twins) { return gloo_->_reduce_scatter_base(twins[0], twins[1], options); });
  }

  // A sender must not wait, or two stages could each wait for the other.
  Work send(std::vector<at::Tensor>& tensors, int rank, int tag) override {
    const BelowEverything plain;
    std::vector<at::Tensor> place{at::full({1}, next_exchange_with(rank), at::kLong)};
    places_sent_.emplace_back(gloo_->send(place, rank, kPlaceTag), place[0]);
    std::vector<at::Tensor> twins = twins_of(tensors);
    return gloo_->send(twins, rank, tag);
  }
  Work recv(std::vector<at::Tensor>& tensors, int rank, int tag) override {
    const BelowEverything plain;
    std::vector<at::Tensor> place{at::empty({1}, at::kLong)};
    gloo_->recv(place, rank, kPlaceTag)->wait();
    TORCH_CHECK(place[0].item<std::int64_t>() == next_exchange_with(rank) || !as_nccl_,
                "two ranks send and receive in different orders, which can hang NCCL");
    return carry(tensors, [&](auto& twins) { return gloo_->recv(twins, rank, tag); });
  }

 private:
  static constexpr int kPlaceTag = 99;

  /// Sends and receives count alike, on whichever communicator.
  [[nodiscard]] std::int64_t next_exchange_with(int rank) const {
    static std::map<std::int64_t, std::int64_t> counts;
    return counts[processes_[rank].item<std::int64_t>()]++;
  }

  Work carry(const std::vector<at::Tensor>& tensors,
             const std::function<Work(std::vector<at::Tensor>&)>& collective) const {
    const BelowEverything plain;
    std::vector<at::Tensor> twins = twins_of(tensors);
    collective(twins)->wait();
    return c10::make_intrusive<Done>(tensors);
  }

  [[nodiscard]] std::vector<at::Tensor> twins_of(const std::vector<at::Tensor>& tensors) const {
    refuse_while_capturing("a collective");
    std::vector<at::Tensor> twins;
    for (const at::Tensor& tensor : tensors) {
      TORCH_CHECK(tensor.device() == device_, "Tensor found on device ", tensor.device(),
                  " but backend constrained to ", device_);
      TORCH_CHECK(!as_nccl_ || tensor.is_contiguous(), "Tensors must be contiguous");
      twins.push_back(twin_of(tensor));
    }
    return twins;
  }

  c10::intrusive_ptr<c10d::Backend> gloo_;
  bool as_nccl_;
  at::Tensor processes_;
  std::vector<std::pair<Work, at::Tensor>> places_sent_;
  at::Device device_ = resolved();
};

const bool kHasTransport = [] {
  gpu_transport_factory() = [](const GpuTransport::Rank& rank) -> GpuTransport {
    return {.name = rank.own_gpus ? "simulated NCCL" : "Gloo",
            .type = c10d::ProcessGroup::BackendType::CUSTOM,
            .backend = c10::make_intrusive<DeviceBackend>(rank)};
  };
  return true;
}();

}  // namespace
}  // namespace lockstep::simulated
