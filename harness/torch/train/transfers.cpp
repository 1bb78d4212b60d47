#include "harness/torch/train/transfers.hpp"

#include <ATen/ATen.h>

#include <map>

namespace lockstep {

std::vector<at::Tensor> moved_together(std::vector<at::Tensor> tensors, at::Device device) {
  std::map<std::pair<c10::DeviceIndex, at::ScalarType>, std::vector<at::Tensor*>> alike;
  for (at::Tensor& tensor : tensors) {
    if (tensor.is_cpu() != device.is_cpu() && tensor.layout() == at::kStrided &&
        tensor.numel() <= kMostElementsTogether)
      alike[{tensor.device().index(), tensor.scalar_type()}].push_back(&tensor);
  }
  for (const auto& group : alike) {
    std::vector<at::Tensor> flat;
    for (const at::Tensor* tensor : group.second) flat.push_back(tensor->detach().reshape(-1));
    const at::Tensor all = at::cat(flat).to(device);
    for (std::int64_t begin = 0; at::Tensor* tensor : group.second) {
      *tensor = all.narrow(0, begin, tensor->numel()).view(tensor->sizes());
      begin += tensor->numel();
    }
  }
  return tensors;
}

std::vector<double> numbers_in(const std::vector<at::Tensor>& scalars) {
  std::vector<double> numbers;
  for (const at::Tensor& scalar : moved_together(scalars, at::kCPU)) numbers.push_back(scalar.item<double>());
  return numbers;
}

}  // namespace lockstep
