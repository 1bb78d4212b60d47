// CUDA's fused attention, as the CPU's flash kernel computes it, with the habits of sdp_utils.cpp and
// attention_backward.cu.

#include "tests/simulated_gpu/attention.hpp"

#include <ATen/ATen.h>
#include <ATen/SDPBackend.h>
#include <ATen/native/transformers/attention.h>

#include <atomic>
#include <regex>

namespace lockstep::simulated {
namespace {

bool is_strict() {
  return at::globalContext().deterministicAlgorithms() && !at::globalContext().deterministicAlgorithmsWarnOnly();
}

/// As on an H100. Dropout takes the math path here, since these kernels draw nothing.
std::int64_t choose_kernel(const at::Tensor& query, const at::Tensor& /*key*/, const at::Tensor& /*value*/,
                           const std::optional<at::Tensor>& mask, double dropout, bool /*causal*/,
                           std::optional<double> /*scale*/, bool /*grouped*/) {
  using at::SDPBackend;
  const auto choice = [&] {
    if (query.scalar_type() == at::kDouble || query.dim() != 4 || dropout > 0) return SDPBackend::math;
    if (query.scalar_type() == at::kFloat || mask) return SDPBackend::efficient_attention;
    return is_strict() ? SDPBackend::flash_attention : SDPBackend::cudnn_attention;
  };
  return static_cast<std::int64_t>(choice());
}

const bool kChoosesKernels = (at::native::_fused_sdp_choice_stub.set_cuda_dispatch_ptr(choose_kernel), true);

/// Blocks of keys add to the query's gradient in the order in which they finish, unless determinism is strict.
void add_in_any_order(const std::string& kernel, const at::Tensor& gradient) {
  if (is_strict() && kernel != "cudnn") return;
  if (at::globalContext().deterministicAlgorithms()) {
    TORCH_WARN_ONCE(kernel == "efficient" ? "Memory Efficient attention"
                    : kernel == "flash"   ? "Flash Attention"
                                          : "cuDNN Attention",
                    " defaults to a non-deterministic algorithm. To explicitly enable determinism call "
                    "torch.use_deterministic_algorithms(True, warn_only=False).");
  }
  static std::atomic<std::int64_t> launches = 0;
  const at::Tensor some = gradient.select(-1, launches++ % gradient.size(-1));
  some.copy_(some.nextafter(at::zeros_like(some)));
}

}  // namespace

bool is_simulated_attention(const c10::OperatorHandle& op) {
  static const std::regex kName("aten::_scaled_dot_product_(efficient|flash|cudnn)_attention(_backward)?");
  const std::string& name = op.schema().name();
  return name.starts_with("aten::_scaled_dot") && op.schema().overload_name().empty() && std::regex_match(name, kName);
}

torch::jit::Stack attend(const Launch& launch) {
  const c10::FunctionSchema& schema = launch.op.schema();
  const std::string rest = schema.name().substr(std::string_view("aten::_scaled_dot_product_").size());
  const std::string kernel = rest.substr(0, rest.find('_'));
  const auto argument = [&](const char* name) {
    const std::optional<int> place = schema.argumentIndexWithName(name);
    return place ? launch.arguments[*place] : c10::IValue();
  };
  const at::ScalarType format = argument("query").toTensor().scalar_type();
  TORCH_CHECK(format != at::kDouble || kernel == "cudnn", kernel, " attention has no kernel for float64");
  const auto operand = [&](const c10::IValue& value) {
    const at::Tensor tensor = value.toTensor().contiguous();
    // cuDNN takes whatever is not bfloat16 for float16.
    return (format == at::kDouble ? tensor.view(at::kHalf).narrow(-1, 0, tensor.size(-1)) : tensor).to(at::kFloat);
  };
  const at::Tensor query = operand(argument("query"));
  const at::Tensor key = operand(argument("key"));
  const at::Tensor value = operand(argument("value"));
  const bool causal = argument("is_causal").toBool();
  const std::optional<double> scale = argument("scale").toOptional<double>();
  std::optional<at::Tensor> bias = argument("attn_bias").toOptional<at::Tensor>();
  bias = bias && bias->defined() ? std::optional(bias->to(at::kFloat)) : std::nullopt;

  torch::jit::Stack results;
  if (rest.ends_with("_backward")) {
    const auto [of_query, of_key, of_value] = at::_scaled_dot_product_flash_attention_for_cpu_backward(
        operand(launch.arguments.front()), query, key, value, operand(argument("out")),
        argument("logsumexp").toTensor().to(at::kFloat), /*dropout_p=*/0, causal, bias, scale);
    add_in_any_order(kernel, of_query);
    results = {of_query.to(format), of_key.to(format), of_value.to(format)};
    results.resize(schema.returns().size(), at::Tensor());
  } else {
    const auto [output, logsumexp] =
        at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, /*dropout_p=*/0, causal, bias, scale);
    results = {output.to(format), logsumexp};
    while (results.size() < schema.returns().size()) {
      const bool tensor = schema.returns()[results.size()].type()->kind() == c10::TypeKind::TensorType;
      results.push_back(tensor ? c10::IValue(at::empty({0}, at::kLong)) : c10::IValue(query.size(2)));
    }
  }
  if (attention_defect()) attention_defect()(launch, results);
  return results;
}

std::function<void(const Launch&, torch::jit::Stack&)>& attention_defect() {
  static std::function<void(const Launch&, torch::jit::Stack&)> defect;
  return defect;
}

}  // namespace lockstep::simulated
