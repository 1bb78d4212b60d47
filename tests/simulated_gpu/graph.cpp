#include "tests/simulated_gpu/graph.hpp"

#include <ATen/ATen.h>
#include <c10/util/ScopeExit.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>

#include "harness/torch/train/operator_watch.hpp"

namespace lockstep::simulated {
namespace {

std::vector<at::Tensor> tensors_of(c10::ArrayRef<c10::IValue> values) {
  std::vector<at::Tensor> found;
  for_each_tensor(values, [&](const at::Tensor& tensor) { found.push_back(tensor); });
  return found;
}

/// A kernel has to run for the shapes of its results to be known. So recording runs each, and is undone afterwards.
class Graph {
 public:
  torch::jit::Stack record(const Launch& launch) {
    const std::scoped_lock lock(mutex_);
    for (const at::Tensor& tensor : tensors_of(launch.arguments)) {
      const c10::Storage& memory = tensor.storage();
      if (before_.contains(memory.unsafeGetStorageImpl())) continue;
      before_[memory.unsafeGetStorageImpl()].assign(static_cast<const char*>(memory.data()), memory.nbytes());
    }
    Node& node = nodes_.emplace_back(Node{.launch = launch});
    torch::jit::Stack results = launch.run();
    for (const at::Tensor& tensor : tensors_of(results)) {
      const bool is_new = before_.try_emplace(tensor.storage().unsafeGetStorageImpl()).second;
      node.outputs.push_back(is_new ? tensor : at::Tensor());
    }
    return results;
  }

  /// What the graph allocated is left as NaN until the first replay.
  void undo() {
    for (const auto& [memory, bytes] : before_) {
      auto* data = static_cast<char*>(memory->mutable_data());
      std::fill(std::ranges::copy(bytes, data).out, data + memory->nbytes(), '\xff');
    }
    before_.clear();
  }

  void replay() const {
    const BelowEverything plain;
    for (const Node& node : nodes_) {
      const std::vector<at::Tensor> results = tensors_of(node.launch.run());
      for (std::size_t i = 0; i < results.size(); ++i) {
        if (node.outputs[i].defined()) node.outputs[i].copy_(results[i]);
      }
    }
  }

 private:
  struct Node {
    Launch launch;
    std::vector<at::Tensor> outputs;  ///< undefined where a result is a view or an argument
  };

  std::mutex mutex_;
  std::vector<Node> nodes_;
  std::map<c10::StorageImpl*, std::string> before_;  ///< the nodes keep these alive
};

std::atomic<Graph*> recording = nullptr;

}  // namespace

std::function<void()> capture_graph(const std::function<void()>& work) {
  refuse_while_capturing("another capture");
  const auto graph = std::make_shared<Graph>();
  recording = graph.get();
  const auto end = c10::make_scope_exit([&] {
    recording = nullptr;
    graph->undo();
  });
  work();
  return [graph] { graph->replay(); };
}

void refuse_while_capturing(std::string_view what) {
  TORCH_CHECK(recording == nullptr, "CUDA error: operation not permitted when stream is capturing: ", what);
}

torch::jit::Stack submit(const Launch& launch) {
  Graph* graph = recording;
  return graph != nullptr ? graph->record(launch) : launch.run();
}

}  // namespace lockstep::simulated
