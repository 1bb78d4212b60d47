#include "modes/stage_pass.hpp"

#include <c10/util/ScopeExit.h>
#include <torch/autograd.h>

#include "harness/torch/train/errors.hpp"
#include "modes/saved_capsule.hpp"

namespace lockstep {
namespace {

/// Stands in the graph for all the later stages.
struct LaterStages : torch::autograd::Function<LaterStages> {
  /// `anchor` needs a gradient, so that the next stage is heard even where `x` needs none.
  static at::Tensor forward(torch::autograd::AutogradContext* node, const at::Tensor& /*x*/, const at::Tensor& anchor,
                            const StageLinks* links) {
    SavedCapsule<StageLinks>::leave(node, *links);

    return at::zeros_like(anchor);
  }

  static torch::autograd::variable_list backward(torch::autograd::AutogradContext* node,
                                                 const torch::autograd::variable_list& /*incoming*/) {
    const StageLinks& links = SavedCapsule<StageLinks>::of(node);
    return {links.stages->receive(links.stages->rank() + 1, links.device).second, {}, {}};
  }
};

}  // namespace

StagePass::StagePass(const StageLinks& links) : links_(links) {
  header_.fields["regions"] = nlohmann::json::array();
  if (!links_.first) return;
  std::tie(header_, received_) = links_.stages->receive(links_.stages->rank() - 1, links_.device);
  received_.requires_grad_(header_.fields["needs_gradient"]);
}

Pass StagePass::forward(const std::function<Pass()>& pass) {
  const auto leave = c10::make_scope_exit([this] { skipping_.reset(); });
  if (links_.first) skipping_.emplace();
  try {
    Pass whole = pass();
    if (!links_.last && !skipping_) return whole;
  } catch (const EarlyExit&) {
    const at::Tensor anchor = at::zeros({}, at::TensorOptions(links_.device).dtype(links_.dtype).requires_grad(true));
    return {.loss = LaterStages::apply(std::exchange(sent_, {}), anchor, &links_)};
  }
  throw std::runtime_error("the forward pass has fewer regions than it had in the trials, so it cannot be a pipeline");
}

at::Tensor StagePass::region(const at::Tensor& x, Context& context,
                             const std::function<at::Tensor(const at::Tensor&)>& run) {
  if (boundary_ % 2 == 1) return run(x);
  const at::Tensor input = cross(x, context);
  std::vector<at::Tensor>& draws = detail::draws_of(context);
  if (!skipping_) {
    const at::Tensor result = run(input);
    header_.fields["regions"].push_back({static_cast<int>(result.scalar_type()), result.sizes().vec(), draws.size()});
    return cross(result, context);
  }
  const nlohmann::json& form = header_.fields["regions"].at(boundary_ / 2);
  draws.resize(form[2]);
  return cross(at::zeros(form[1].get<std::vector<std::int64_t>>(),
                         at::TensorOptions(links_.device).dtype(static_cast<at::ScalarType>(form[0].get<int>()))),
               context);
}

at::Tensor StagePass::cross(const at::Tensor& tensor, Context& context) {
  const std::size_t boundary = boundary_++;
  std::vector<at::Tensor>& draws = detail::draws_of(context);
  if (boundary == links_.first) {
    skipping_.reset();
    draws = header_.tensors.map([&](const at::Tensor& draw) { return draw.to(links_.device); }).values();
    return received_.clone();  // which the model may change in place
  }
  if (boundary != links_.last) return tensor;
  for (std::size_t draw = 0; draw < draws.size(); ++draw) header_.tensors.set(std::to_string(draw), draws[draw]);
  header_.fields["needs_gradient"] = tensor.requires_grad();
  sent_ = tensor;
  links_.stages->send(header_, tensor, links_.stages->rank() + 1);
  throw EarlyExit();  // NOLINT(bugprone-std-exception-baseclass): see EarlyExit
}

void StagePass::send_gradient() const {
  if (links_.first) links_.stages->send({}, received_.grad(), links_.stages->rank() - 1);
}

}  // namespace lockstep
