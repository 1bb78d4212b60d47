#include "harness/torch/audit/attention.hpp"

#include <ATen/ATen.h>

#include <cmath>

namespace lockstep {
namespace {

constexpr std::int64_t kHeads = 1;  // of samples × heads × length × features

/// A call's arguments, under whichever name its kernel gives them.
class AttentionCall {
 public:
  AttentionCall(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> values) : op_(op), values_(values) {}

  [[nodiscard]] c10::IValue value(std::initializer_list<const char*> names) const {
    for (const char* name : names) {
      if (const std::optional<int> place = op_.schema().argumentIndexWithName(name)) return values_[*place];
    }
    return {};
  }
  [[nodiscard]] at::Tensor tensor(std::initializer_list<const char*> names) const {
    return value(names).toOptional<at::Tensor>().value_or(at::Tensor());
  }

 private:
  c10::OperatorHandle op_;
  c10::ArrayRef<c10::IValue> values_;
};

/// What is added to the scores. The math path takes a bias or the causal flag, and the kernels take both.
std::optional<at::Tensor> score_bias(const AttentionCall& call, const at::Tensor& query, const at::Tensor& key) {
  const at::Tensor given = call.tensor({"attn_bias"});
  if (!call.value({"is_causal"}).toBool()) return given.defined() ? std::optional(given) : std::nullopt;
  const at::Tensor causal = at::full({query.size(-2), key.size(-2)}, -INFINITY, query.options()).triu(1);
  return given.defined() ? given + causal : causal;
}

}  // namespace

bool is_gpu_attention(const c10::OperatorHandle& op) {
  const std::string& name = op.schema().name();
  return name.starts_with("aten::") &&
         std::ranges::any_of(std::array{"_efficient_attention", "_flash_attention", "_cudnn_attention"},
                             [&](const char* kernel) { return name.find(kernel) != std::string::npos; }) &&
         name.find("_for_cpu") == std::string::npos;
}

std::vector<c10::IValue> attention_by_math(const c10::OperatorHandle& op, c10::ArrayRef<c10::IValue> arguments) {
  const std::string& name = op.schema().name();
  const AttentionCall call(op, arguments);
  const at::Tensor query = call.tensor({"query"});
  TORCH_CHECK(name.starts_with("aten::_scaled_dot_product_") && !query.is_nested() && query.dim() == 4 &&
              call.value({"dropout_p"}).toDouble() == 0);
  // Several heads of the query may share one of the key and the value.
  const auto for_each_head = [&](const at::Tensor& shared) {
    return shared.repeat_interleave(query.size(kHeads) / shared.size(kHeads), kHeads);
  };
  const at::Tensor key = for_each_head(call.tensor({"key"}));
  const at::Tensor value = for_each_head(call.tensor({"value"}));
  // Flash attention aligns an oblong causal mask at the other corner. scaled_dot_product_attention never asks it to.
  TORCH_CHECK(name.find("flash") == std::string::npos || !call.value({"is_causal"}).toBool() ||
              query.size(-2) == key.size(-2));

  const double scale = call.value({"scale"}).toOptional<double>().value_or(1 / std::sqrt(query.size(-1)));
  const auto [output, weights] =
      at::_scaled_dot_product_attention_math(query, key, value, score_bias(call, query, key), /*dropout_p=*/0,
                                             /*is_causal=*/false, /*dropout_mask=*/{}, scale);
  if (!name.ends_with("_backward")) return {output};

  // The kernels take the softmax's correction from the saved output, so its rounding is no error of theirs.
  const at::Tensor incoming = call.tensor({"grad_out", "grad_out_"});
  const at::Tensor of_scores =
      weights * (incoming.matmul(value.mT()) - (incoming * call.tensor({"out"})).sum(-1, /*keepdim=*/true));
  const auto summed_for = [&](const char* shared, const at::Tensor& gradient) {
    return gradient.unflatten(kHeads, {call.tensor({shared}).size(kHeads), -1}).sum(kHeads + 1);
  };
  std::vector<c10::IValue> gradients{of_scores.matmul(key) * scale,
                                     summed_for("key", of_scores.mT().matmul(query) * scale),
                                     summed_for("value", weights.mT().matmul(incoming)), of_scores};
  gradients.resize(op.schema().returns().size());  // only some kernels differentiate the bias
  return gradients;
}

}  // namespace lockstep
