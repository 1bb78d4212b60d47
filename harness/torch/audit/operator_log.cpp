#include "harness/torch/audit/operator_log.hpp"

#include <torch/csrc/autograd/function.h>

#include <fstream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <random>
#include <span>

#include "harness/core/system/files.hpp"
#include "harness/core/trace/safetensors.hpp"
#include "harness/torch/audit/rerun.hpp"
#include "harness/torch/train/operator_watch.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

struct Entry {
  std::string what;
  double length = 0;
  double projection = 0;  ///< on a fixed direction of ±1s, so that it moves about as far as the results do
};

NLOHMANN_DEFINE_TYPE_NON_INTRUSIVE(Entry, what, length, projection)  // NOLINT: the macro's own code

void add(const at::Tensor& result, Entry& entry) {
  if (!result.is_floating_point() || result.is_sparse()) return;
  const at::Tensor values = result.detach().to(at::kCPU, at::kDouble).contiguous();
  std::minstd_rand signs;  // NOLINT(bugprone-random-generator-seed): both logs must use the same
  double squares = entry.length * entry.length;
  for (const double value : std::span(values.data_ptr<double>(), values.numel())) {
    const double sign = signs() > std::minstd_rand::max() / 2 ? 1 : -1;
    if (!(std::abs(value) < std::numeric_limits<float>::max())) continue;
    squares += value * value;
    entry.projection += sign * value;
  }
  entry.length = std::sqrt(squares);
}

class Logged final : public WatchedLoop {
 public:
  Logged(std::unique_ptr<Loop> watched, std::int64_t step, std::string file)
      : WatchedLoop(std::move(watched)), step_(step), file_(std::move(file)) {}

  Tensors step() override {
    if (loop().index != step_) return loop().step();
    const OperatorWatch watch([this](const c10::OperatorHandle& op, torch::jit::Stack& stack) { log(op, stack); },
                              OperatorWatch::Depth::Kernels);
    Tensors record = loop().step();
    replace_file(file_, {Json(entries_).dump()});
    return record;
  }

 private:
  void log(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    const std::vector<c10::Argument>& formals = op.schema().arguments();
    const std::vector<c10::IValue> arguments = torch::jit::last(stack, formals.size()).vec();
    op.callBoxed(stack);
    if (!computes(op, arguments) || op.schema().name().starts_with("c10d::")) return;

    const auto node = torch::autograd::get_current_node();
    Entry entry{.what = signature_of(op, arguments) + (node ? " in " + node->name() : "")};
    const auto note = [&](const at::Tensor& result) { add(result, entry); };
    for_each_tensor(torch::jit::last(stack, op.schema().returns().size()), note);
    for (std::size_t i = 0; i < formals.size() && op.schema().returns().empty(); ++i) {
      if (formals[i].alias_info() != nullptr && formals[i].alias_info()->isWrite()) for_each_tensor(arguments[i], note);
    }
    const std::scoped_lock lock(mutex_);
    entries_.push_back(std::move(entry));
  }

  std::int64_t step_;
  std::string file_;
  std::mutex mutex_;
  std::vector<Entry> entries_;
};

std::vector<Entry> read(const std::string& file) { return Json::parse(std::ifstream(file)); }

}  // namespace

std::unique_ptr<Training> with_operator_log(std::unique_ptr<Loop> loop, std::int64_t step, std::string file) {
  return std::make_unique<Logged>(std::move(loop), step, std::move(file));
}

std::string first_operator_apart(const std::string& first_file, const std::string& second_file, double least) {
  // Threads, and another release's decompositions, change the order, so each is held to the nearest of its kind.
  std::unordered_map<std::string, std::vector<Entry>> others;
  for (const Entry& entry : read(second_file)) others[entry.what].push_back(entry);
  double so_far = 0;
  for (const Entry& entry : read(first_file)) {
    if (!others.contains(entry.what) || entry.length == 0) continue;
    double gap = std::numeric_limits<double>::infinity();
    for (const Entry& other : others[entry.what]) {
      gap = std::min(gap, std::hypot(other.projection - entry.projection, other.length - entry.length) / entry.length);
    }
    if (gap > least && gap > 100 * so_far) return entry.what;
    so_far = std::max(so_far, gap);
  }
  return "";
}

}  // namespace lockstep
