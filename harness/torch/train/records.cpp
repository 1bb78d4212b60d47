#include "harness/torch/train/records.hpp"

#include <ATen/ATen.h>

#include <algorithm>

#include "harness/core/trace/key.hpp"
#include "harness/torch/train/formats.hpp"
#include "harness/torch/train/transfers.hpp"

namespace lockstep {
namespace {

/// The judge's type that holds this tensor's values exactly.
std::pair<at::ScalarType, Array::Type> widened(const at::Tensor& tensor) {
  if (tensor.scalar_type() == at::kDouble) return {at::kDouble, Array::Type::Float64};
  if (tensor.is_floating_point()) return {at::kFloat, Array::Type::Float32};
  return {at::kLong, Array::Type::Int64};
}

bool is_plain(const at::Tensor& tensor) { return tensor.is_cpu() && !tensor.is_sparse() && tensor.is_contiguous(); }

Array as_array(const at::Tensor& tensor) {
  if (tensor.is_complex()) return as_array(at::view_as_real(tensor.resolve_conj()));
  const auto [dtype, type] = widened(tensor);
  const Precision stored = precision_of(tensor.scalar_type());
  const auto host = std::make_shared<at::Tensor>(is_plain(tensor) && tensor.scalar_type() == dtype
                                                     ? tensor
                                                     : tensor.detach().to_dense().to(at::kCPU, dtype).contiguous());
  return {.type = type,
          .shape = tensor.sizes().vec(),
          .data = {host, host->const_data_ptr()},
          .widened_from = stored > Precision::Float32 ? std::optional(stored) : std::nullopt};
}

}  // namespace

Record as_record(const Tensors& tensors) { return on_device(tensors, at::kCPU).map(as_array); }

Tensors on_device(const Tensors& tensors, at::Device device) {
  const std::vector<at::Tensor> moved = moved_together(tensors.values(), device);
  std::size_t place = 0;
  return tensors.map([&](const at::Tensor&) { return moved[place++]; });
}

Tensors as_tensors(const Record& record) {
  return record.map([](const Array& array) {
    const at::ScalarType dtype =
        std::array{at::kDouble, at::kFloat, at::kLong}.at(static_cast<std::size_t>(array.type));
    const at::Tensor tensor =
        at::from_blob(const_cast<void*>(array.data.get()), array.shape, [held = array.data](void*) {}, dtype);
    return array.widened_from ? tensor.to(dtype_of(*array.widened_from)) : tensor;
  });
}

Tensors as_tensors_like(const Record& record, const Tensors& own) {
  Tensors tensors = as_tensors(record);
  if (std::ranges::none_of(own, [](const auto& item) { return item.second.is_complex() || item.second.is_sparse(); }))
    return tensors;
  for (const auto& [text, tensor] : Tensors(tensors)) {
    const Key key = Key::parse(text);
    const at::Tensor* model = own.find((key.kind == Kind::Buffer ? "buffer/" : "param/") + key.name);
    if (model == nullptr) continue;
    if (model->is_complex() && tensor.dim() == model->dim() + 1) tensors.set(text, at::view_as_complex(tensor));
    if (model->is_sparse() && tensor.dim() == model->dim()) tensors.set(text, tensor.to_sparse(model->sparse_dim()));
  }
  return tensors;
}

}  // namespace lockstep
