#include "modes/kernel/operator.hpp"

#include <ATen/TensorIterator.h>
#include <torch/library.h>
#ifdef LOCKSTEP_CUDA
#include <c10/cuda/CUDAException.h>
#include <c10/cuda/CUDAGuard.h>
#endif

#include "harness/core/judge/vector_units.hpp"
#include "modes/kernel/member_step.hpp"

namespace lockstep::kernel {
namespace {

/// Less than so many sigmoids are done before a second thread has started on them.
constexpr std::int64_t kWorthAThread = 8192;
/// With a block of members, so many samples stay in the first cache.
constexpr int kSamplesAtOnce = 32;

template <class Real>
void run_on_cpu(const Step<Real>& step, const at::Tensor& losses) {
  const auto train_blocks = [&](std::int64_t begin, std::int64_t end) {
    vectorised([step, begin, end] {
      for (std::int64_t first = begin; first < end; first += kBlock) differentiate<kBlock, kSamplesAtOnce>(step, first);
      update(step, begin, end);
    });
  };
  const std::int64_t grain = kWorthAThread / step.samples;
  if (step.members <= grain || at::get_num_threads() == 1) return train_blocks(0, step.members);
  // An iterator shares the members out over LibTorch's own threads, whichever compiler and OpenMP built this file.
  at::TensorIterator members = at::TensorIterator::borrowing_nullary_op(losses);
  members.for_each(
      [&](char** data, const std::int64_t* /*strides*/, std::int64_t count) {
        const std::int64_t begin = reinterpret_cast<Real*>(data[0]) - step.losses;
        // The blocks that begin in its share.
        train_blocks(at::divup(begin, kBlock) * kBlock, at::divup(begin + count, kBlock) * kBlock);
      },
      grain);
}

void ensemble_step_operator(const at::Tensor& weights, const at::Tensor& exp_avg, const at::Tensor& exp_avg_sq,
                            const at::Tensor& gradients, const at::Tensor& losses, const at::Tensor& outputs,
                            const at::Tensor& x, double weight, double lr, double beta1, double beta2, double eps,
                            std::int64_t count) {
  const std::int64_t members = losses.numel();
  const auto fits = [&](const at::Tensor& tensor, at::IntArrayRef shape) {
    return tensor.sizes() == shape && tensor.is_contiguous() && tensor.device() == x.device();
  };
  const std::array<std::int64_t, 2> state{kRows, members};
  TORCH_CHECK(members % kBlock == 0 && x.numel() > 0 && fits(x, {x.size(0), 2}) && fits(losses, {members}) &&
                  fits(weights, state) && fits(exp_avg, state) && fits(exp_avg_sq, state) && fits(gradients, state) &&
                  (outputs.numel() == 0 || fits(outputs, {x.size(0), members})),
              "ensemble_step_ was given tensors of the wrong shape, layout or device");
  const auto run = [&]<class Real>(Real /*format*/) {
    const auto correction = [&](double beta) { return 1 - std::pow(beta, count); };
    const Step<Real> step{.weights = weights.data_ptr<Real>(),
                          .exp_avg = exp_avg.data_ptr<Real>(),
                          .exp_avg_sq = exp_avg_sq.data_ptr<Real>(),
                          .gradients = gradients.data_ptr<Real>(),
                          .losses = losses.data_ptr<Real>(),
                          .outputs = outputs.numel() > 0 ? outputs.data_ptr<Real>() : nullptr,
                          .x = x.data_ptr<Real>(),  // clang and g++ mangle const_data_ptr<T> differently
                          .members = members,
                          .samples = x.size(0),
                          .share = static_cast<Real>(1 / weight),
                          .one_minus_beta1 = static_cast<Real>(1 - beta1),
                          .beta2 = static_cast<Real>(beta2),
                          .one_minus_beta2 = static_cast<Real>(1 - beta2),
                          .step_size = static_cast<Real>(lr / correction(beta1)),
                          .inverse_root_of_correction = static_cast<Real>(1 / std::sqrt(correction(beta2))),
                          .eps = static_cast<Real>(eps)};
    if (x.is_cpu()) return run_on_cpu(step, losses);
#ifdef LOCKSTEP_CUDA
    const c10::cuda::CUDAGuard on_its_device(x.device());
    launch(step, c10::cuda::getCurrentCUDAStream().stream());
    C10_CUDA_KERNEL_LAUNCH_CHECK();
#else
    TORCH_CHECK(false, "this build has no CUDA kernel");
#endif
  };
  x.scalar_type() == at::kDouble ? run(double()) : run(float());
}

}  // namespace

void ensemble_step(const std::array<at::Tensor, 4>& state, const at::Tensor& losses, const at::Tensor& outputs,
                   const at::Tensor& x, double weight, const Adam& adam, std::int64_t step) {
  static const auto handle = c10::Dispatcher::singleton()
                                 .findSchemaOrThrow("lockstep::ensemble_step_", "")
                                 .typed<decltype(ensemble_step_operator)>();
  const at::AutoDispatchBelowADInplaceOrView no_autograd;
  handle.call(state[0], state[1], state[2], state[3], losses, outputs, x, weight, adam.lr, adam.beta1, adam.beta2,
              adam.eps, step);
}

TORCH_LIBRARY(lockstep, library) {  // NOLINT: the macro's own code
  library.def(
      "ensemble_step_(Tensor(a!) weights, Tensor(b!) exp_avg, Tensor(c!) exp_avg_sq, Tensor(d!) gradients, "
      "Tensor(e!) losses, Tensor(f!) outputs, Tensor x, float weight, float lr, float beta1, float beta2, float eps, "
      "int step) -> ()");
  library.impl("ensemble_step_", c10::DispatchKey::CompositeExplicitAutograd, ensemble_step_operator);
}

}  // namespace lockstep::kernel
