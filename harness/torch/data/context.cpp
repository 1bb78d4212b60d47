#include <ATen/ATen.h>

#include <cmath>
#include <limits>

#include "harness/torch/data/overrides.hpp"

namespace lockstep {

at::Tensor Context::dropout(const at::Tensor& x, double probability) {
  if (!training_ || probability == 0) return x;
  return x * (uniform(x.sizes().slice(1)) >= probability) / (1 - probability);
}

at::Tensor Context::all_gather(const at::Tensor& x) {
  return overrides_ != nullptr && overrides_->all_gather ? overrides_->all_gather(x) : x;
}

std::int64_t Context::first_row() const { return overrides_ != nullptr ? overrides_->first_row : 0; }

at::Tensor Context::region(const at::Tensor& x, const Region& work) {
  return overrides_ != nullptr && overrides_->region ? overrides_->region(x, work, *this) : work(x, *this);
}

at::Tensor Context::causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value) {
  if (overrides_ != nullptr && overrides_->causal_attention) return overrides_->causal_attention(query, key, value);
  const at::Tensor scores = query.matmul(key.mT()) / std::sqrt(static_cast<double>(query.size(-1)));
  const at::Tensor later = at::ones({query.size(-2), key.size(-2)}, query.options().dtype(at::kBool)).triu(1);
  return scores.masked_fill(later, -std::numeric_limits<double>::infinity()).softmax(-1).matmul(value);
}

at::Tensor Context::linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias) {
  return overrides_ != nullptr && overrides_->linear ? overrides_->linear(x, weight, bias)
                                                     : at::linear(x, weight, bias);
}

}  // namespace lockstep
