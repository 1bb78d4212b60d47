#include "harness/torch/train/cut_finder.hpp"

#include <ATen/ATen.h>
#include <ATen/MemoryOverlap.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <torch/csrc/autograd/graph_task.h>

#include "harness/core/trace/cut.hpp"
#include "harness/torch/train/interceptor.hpp"
#include "harness/torch/train/operator_watch.hpp"
#include "harness/torch/train/transfers.hpp"

namespace lockstep {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// Without its namespace and the mark of an operator that works in place. The products of matrices count as one.
std::string_view family_of(std::string_view name) {
  name.remove_prefix(name.rfind(':') + 1);
  if (name.ends_with('_')) name.remove_suffix(1);
  return is_among(name, {"linear", "addmm", "mm", "bmm", "baddbmm"}) ? "matmul" : name;
}

at::Tensor copy_for(const CutVisitor& visitor, const at::Tensor& tensor, std::optional<std::int64_t> members = {}) {
  const at::Tensor values = members ? tensor.detach().movedim(*members, 0) : tensor.detach();
  const bool stays = visitor.takes_any_device() && values.numel() <= kMostElementsTogether;
  return at::empty(values.sizes(), at::dtype(at::kFloat).device(stays ? values.device() : at::kCPU)).copy_(values);
}

/// One version of one tensor. It has several names if it is one layer's output and the next one's input.
struct Site {
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> tensor;  ///< so that its address is not reused
  std::int64_t version = 0;
  std::optional<std::int64_t> members;
  std::vector<std::string> names;
  at::Tensor values;
  bool replaced = false;
  int gradients = 0;
};

}  // namespace

struct CutFinder::Pass : std::enable_shared_from_this<Pass> {
  std::shared_ptr<CutVisitor> visitor;
  std::unordered_map<std::string, int> calls;
  /// For each parameter and operator, the calls without a graph and their results. A recomputation has one of them.
  std::unordered_map<std::string, std::vector<std::pair<int, at::Tensor>>> without_graph;
  bool finished = false;
  double loss_scale = 1;  ///< stays 1 for gradients that the forward pass itself asks for

  at::Tensor visit_gradient(Site& site, const at::Tensor& gradient) const {
    if (!gradient.defined() || gradient.layout() != at::kStrided) return gradient;
    const Unintercepted unseen;
    const at::Tensor values = copy_for(*visitor, gradient, site.members);
    if (loss_scale != 1) values.div_(loss_scale);
    const std::string count = site.gradients++ == 0 ? "" : std::to_string(site.gradients);
    at::Tensor given;
    // The layer that took the tensor has made its gradient, and so comes first.
    for (auto name = site.names.rbegin(); name != site.names.rend(); ++name) {
      at::Tensor offered = visitor->visit(fmt::format("{}{}{}", *name, cut::kGradient, count), values, !!site.members);
      if (offered.defined()) given = std::move(offered);
    }
    if (!given.defined()) return gradient;
    const at::Tensor theirs = at::empty_like(gradient).copy_(loss_scale != 1 ? given * loss_scale : given);
    // A second derivative needs the graph behind it.
    return gradient.requires_grad() ? theirs + (gradient - gradient.detach()) : theirs;
  }
};

class CutFinder::Watch {
 public:
  explicit Watch(CutFinder& finder) : finder_(&finder), outer_(std::exchange(innermost, this)) {}
  Watch(const Watch&) = delete;
  Watch& operator=(const Watch&) = delete;
  ~Watch() { innermost = outer_; }

  static inline thread_local Watch* innermost = nullptr;
  static inline thread_local Pass* running = nullptr;

  void call(const c10::OperatorHandle& op, torch::jit::Stack& stack) {
    const c10::FunctionSchema& schema = op.schema();
    call(schema.name(), torch::jit::last(stack, schema.arguments().size()), [&] {
      op.callBoxed(stack);
      return torch::jit::last(stack, schema.returns().size());
    });
  }

  /// `run` makes the call, and returns its results.
  void call(std::string_view name, c10::ArrayRef<c10::IValue> arguments,
            const std::function<c10::ArrayRef<c10::IValue>()>& run) {
    // The operators of a backward pass within the forward pass are no layers.
    if (within_call_ || torch::autograd::get_current_graph_task_id() != graph_task_) return (void)run();
    within_call_ = true;
    const auto leave = c10::make_scope_exit([this] { within_call_ = false; });
    const std::string_view family = family_of(name);
    Operands operands = operands_of(arguments);
    if (operands.floating && running != nullptr) running->visitor->called(family);

    const bool takes_only_form = family == "to" || family.ends_with("_as");
    if (takes_only_form && !arguments.empty()) operands = operands_of(arguments.slice(0, 1));
    if (operands.activations.empty() && operands.constant) {
      for_each_tensor(
          run(), [&](const at::Tensor& result) { derived_[result.unsafeGetTensorImpl()] = {result, operands.owners}; });
    } else if (operands.owners.empty()) {
      for_each_tensor(run(), [&](const at::Tensor& result) { derived_.erase(result.unsafeGetTensorImpl()); });
    } else {
      cut_around(family, operands, run);
    }
  }

 private:
  using Owners = std::vector<const Owner*>;

  struct Operands {
    Owners owners;  ///< in the model's order
    std::vector<at::Tensor> activations;
    std::vector<at::Tensor> constants;
    bool constant = false;  ///< some operand is a parameter or a buffer, or follows from them
    bool floating = false;
  };

  Operands operands_of(c10::ArrayRef<c10::IValue> arguments) {
    Operands found;
    for_each_tensor(arguments, [&](const at::Tensor& tensor) {
      found.floating = found.floating || tensor.is_floating_point();
      if (const auto derived = derived_.find(tensor.unsafeGetTensorImpl()); derived != derived_.end()) {
        std::ranges::copy(derived->second.second, std::back_inserter(found.owners));
      } else if (const Owner* owner = finder_->owner_of(tensor)) {
        if (!owner->name.empty()) found.owners.push_back(owner);
      } else {
        if (tensor.dim() > 0 || tensor.requires_grad()) found.activations.push_back(tensor);
        return;
      }
      found.constants.push_back(tensor);
      found.constant = true;
    });
    std::ranges::sort(found.owners, {}, &Owner::order);
    found.owners.erase(std::ranges::unique(found.owners).begin(), found.owners.end());
    return found;
  }

  void cut_around(std::string_view family, const Operands& operands,
                  const std::function<c10::ArrayRef<c10::IValue>()>& run) {
    const std::shared_ptr<Pass>& pass = operands.owners.front()->pass;
    const std::string layer = fmt::format("{}/{}", operands.owners.front()->name, family);
    // What goes into a sum or a product depends on how the formula is written.
    const bool cuts_inputs = !is_among(family, {"add", "sub", "mul", "div", "addcmul", "cat"});
    const auto visit_all = [&](int number, const std::vector<at::Tensor>& tensors, const std::string& role) {
      for (int place = 0; const at::Tensor& tensor : tensors) {
        if (!tensor.is_floating_point() || tensor.layout() != at::kStrided) continue;
        const std::string name = fmt::format("{}/{}/{}", layer, number, role);
        if (visitor_may(*pass, tensor, role == "in"))
          visit(pass, place == 0 ? name : fmt::format("{}-{}", name, place), tensor);
        ++place;
      }
    };

    std::optional<int> number;
    if (!pass->finished) number = pass->calls[layer]++;
    if (number && cuts_inputs) visit_all(*number, operands.activations, "in");
    std::vector<at::Tensor> results;
    for_each_tensor(run(), [&](const at::Tensor& result) {
      derived_.erase(result.unsafeGetTensorImpl());
      const auto shares_memory = [&](const at::Tensor& constant) { return result.is_alias_of(constant); };
      if (!pass->visitor->writes() || std::ranges::none_of(operands.constants, shares_memory))
        results.push_back(result);
    });
    if (results.empty()) return;
    if (!number) {
      number = recomputed_call(pass->without_graph[layer], results.front());
      if (!number) return;
      if (cuts_inputs) visit_all(*number, operands.activations, "in");
    } else if (!at::GradMode::is_enabled()) {
      pass->without_graph[layer].emplace_back(*number, summary_of(results.front()));
    }
    // With a bias, it is another tensor than without.
    visit_all(*number, results,
              operands.owners.size() == 1 ? "out" : fmt::format("out+{}", operands.owners.size() - 1));
  }

  static bool visitor_may(const Pass& pass, const at::Tensor& tensor, bool input) {
    return !pass.visitor->writes() ||
           ((!input || tensor.grad_fn() != nullptr) && at::has_internal_overlap(tensor) != at::MemOverlap::Yes);
  }

  static at::Tensor summary_of(const at::Tensor& result) {
    const Unintercepted unseen;
    return result.detach().abs().sum(at::kFloat);
  }

  /// Regions are recomputed last first, so a layer that several of them call is told apart by its result.
  static std::optional<int> recomputed_call(std::vector<std::pair<int, at::Tensor>>& calls, const at::Tensor& result) {
    if (calls.empty()) return std::nullopt;
    const at::Tensor summary = summary_of(result);
    const auto nearest = std::ranges::min_element(
        calls, {}, [&](const auto& call) { return (call.second - summary).abs().template item<double>(); });
    const int number = nearest->first;
    calls.erase(nearest);
    return number;
  }

  void visit(const std::shared_ptr<Pass>& pass, const std::string& name, at::Tensor tensor) {
    const Unintercepted unseen;
    std::optional<std::int64_t> members;
    if (const auto behind = finder_->unbatch_ ? finder_->unbatch_(tensor) : std::nullopt)
      std::tie(tensor, members) = *behind;
    std::shared_ptr<Site>& site = sites_[tensor.unsafeGetTensorImpl()];
    if (!site || site->version != tensor._version()) {
      site = std::make_shared<Site>(Site{.tensor = decltype(Site::tensor)(tensor.getIntrusivePtr()),
                                         .version = tensor._version(),
                                         .members = members});
      if (!pass->finished) site->values = copy_for(*pass->visitor, tensor, members);
      if (tensor.requires_grad())
        tensor.register_hook(
            [pass, site](const at::Tensor& gradient) { return pass->visit_gradient(*site, gradient); });
    }
    site->names.push_back(name);
    if (pass->finished || site->replaced) return;
    const at::Tensor given = pass->visitor->visit(name, site->values, members.has_value());
    site->replaced = given.defined();
    // In place and past autograd's count of versions, so that skip connections and saved tensors hold it too.
    if (site->replaced) tensor.variable_data().copy_(given);
  }

  CutFinder* finder_;
  Watch* outer_;
  int graph_task_ = torch::autograd::get_current_graph_task_id();
  bool within_call_ = false;
  std::unordered_map<const c10::TensorImpl*, std::pair<at::Tensor, Owners>> derived_;
  std::unordered_map<const c10::TensorImpl*, std::shared_ptr<Site>> sites_;
};

const CutFinder::Owner* CutFinder::owner_of(const at::Tensor& tensor) {
  const std::scoped_lock lock(mutex_);
  const auto found = owners_.find(tensor.unsafeGetTensorImpl());
  return found != owners_.end() ? &found->second : nullptr;
}

void CutFinder::claim(const Model& model, const std::shared_ptr<Pass>& pass) {
  const std::scoped_lock lock(mutex_);
  for (std::size_t order = 0; const auto& [name, parameter] : model.parameters)
    owners_[parameter.unsafeGetTensorImpl()] = {.order = order++, .name = name, .pass = pass};
  for (const auto& item : model.buffers) owners_[item.second.unsafeGetTensorImpl()] = {};
}

std::shared_ptr<CutFinder::Pass> CutFinder::forward(const Model& model, std::shared_ptr<CutVisitor> visitor,
                                                    const std::function<at::Tensor()>& pass) {
  auto own = std::make_shared<Pass>();
  own->visitor = std::move(visitor);
  claim(model, own);
  Watch::running = own.get();
  const auto leave = c10::make_scope_exit([] { Watch::running = nullptr; });
  const at::Tensor loss = pass();
  own->finished = true;
  if (loss.requires_grad())
    loss.register_hook([own](const at::Tensor& gradient) { own->loss_scale = gradient.item<double>(); });
  return own;
}

void CutFinder::return_to(const Model& model, const std::shared_ptr<Pass>& pass) {
  claim(model, pass);
  const std::scoped_lock lock(mutex_);
  for (const auto& item : hooked_) *item.second = pass;
}

std::shared_ptr<void> CutFinder::watch_from_now(const Model& model, std::shared_ptr<CutVisitor> visitor) {
  const auto own = std::make_shared<Pass>();
  own->visitor = std::move(visitor);
  claim(model, own);
  return std::make_shared<Interceptor>(
      [own, watch = std::make_shared<Watch>(*this)](const c10::OperatorHandle& op, torch::jit::Stack& stack) {
        if (!at::GradMode::is_enabled()) return op.callBoxed(stack);
        Watch::running = own.get();
        const auto leave = c10::make_scope_exit([] { Watch::running = nullptr; });
        watch->call(op, stack);
      });
}

void CutFinder::watch_partial_sums(const Tensors& parameters, bool stacks) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [name, parameter] : parameters) {
    if (!parameter.requires_grad() || !parameter.is_floating_point()) continue;
    auto& latest = hooked_[parameter.unsafeGetTensorImpl()];
    if (!latest) {
      latest = std::make_shared<std::weak_ptr<Pass>>();
      parameter.register_hook([latest, stacks, key = fmt::format("{}{}{}", stacks ? "0." : "", name, cut::kPartial)](
                                  const at::Tensor& gradient) {
        const std::shared_ptr<Pass> pass = latest->lock();
        if (!pass || !pass->finished || !gradient.defined() || gradient.layout() != at::kStrided) return;
        const Unintercepted unseen;
        const at::Tensor rows = gradient.detach().reshape({stacks ? gradient.size(0) : 1, -1});
        pass->visitor->visit(key, copy_for(*pass->visitor, rows.to(at::kFloat).norm(2, 1)) / std::abs(pass->loss_scale),
                             stacks);
      });
    }
    *latest = Watch::running->weak_from_this();
  }
}

void CutFinder::watch(const std::function<void()>& work) {
  Watch watch(*this);
  const Interceptor interceptor(
      [&](const c10::OperatorHandle& op, torch::jit::Stack& stack) { watch.call(op, stack); });
  work();
}

at::Tensor CutFinder::as_dense_layer(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias,
                                     const std::function<at::Tensor()>& apply) {
  if (Watch::innermost == nullptr) return apply();
  c10::IValue result;
  Watch::innermost->call("linear", std::vector<c10::IValue>{x, weight, bias}, [&] {
    result = apply();
    return c10::ArrayRef<c10::IValue>(result);
  });
  return result.toTensor();
}

}  // namespace lockstep
