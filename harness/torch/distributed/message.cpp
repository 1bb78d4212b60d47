#include "harness/torch/distributed/message.hpp"

#include <ATen/ATen.h>

#include <cstring>

// The length of the header, the header in CBOR, and then each tensor's bytes. Each part starts aligned.

namespace lockstep {
namespace {

constexpr std::int64_t kAlignment = 16;

std::int64_t aligned(std::size_t bytes) {
  return (static_cast<std::int64_t>(bytes) + kAlignment - 1) / kAlignment * kAlignment;
}

at::Tensor tensor_at(const at::Tensor& bytes, std::int64_t offset, at::ScalarType dtype, at::IntArrayRef shape) {
  return at::from_blob(bytes.data_ptr<std::uint8_t>() + offset, shape, [bytes](void*) {}, dtype);
}

}  // namespace

at::Tensor Message::encoded() const {
  nlohmann::json layout = nlohmann::json::array();
  std::int64_t data = 0;
  for (const auto& [name, tensor] : tensors) {
    layout.push_back({name, static_cast<int>(tensor.scalar_type()), tensor.sizes().vec()});
    data += aligned(tensor.numel() * tensor.element_size());
  }
  const std::vector<std::uint8_t> header = nlohmann::json::to_cbor({{"fields", fields}, {"layout", layout}});
  const std::size_t length = header.size();
  std::int64_t offset = kAlignment + aligned(length);

  const at::Tensor bytes = at::zeros({offset + data}, at::kByte);
  std::memcpy(bytes.data_ptr(), &length, sizeof length);
  std::memcpy(bytes.data_ptr<std::uint8_t>() + kAlignment, header.data(), length);
  for (const auto& [name, tensor] : tensors) {
    const at::Tensor place = tensor_at(bytes, offset, tensor.scalar_type(), tensor.sizes());
    place.copy_(tensor.detach().to_dense());
    offset += aligned(place.nbytes());
  }
  return bytes;
}

Message Message::decoded(const at::Tensor& bytes) {
  const std::uint8_t* start = bytes.data_ptr<std::uint8_t>();
  std::size_t length = 0;
  std::memcpy(&length, start, sizeof length);
  const nlohmann::json header = nlohmann::json::from_cbor(start + kAlignment, start + kAlignment + length);

  Message message{.fields = header["fields"]};
  std::int64_t offset = kAlignment + aligned(length);
  for (const nlohmann::json& entry : header["layout"]) {
    const at::Tensor tensor = tensor_at(bytes, offset, static_cast<at::ScalarType>(entry[1].get<int>()),
                                        entry[2].get<std::vector<std::int64_t>>());
    message.tensors.set(entry[0], tensor);
    offset += aligned(tensor.nbytes());
  }
  return message;
}

}  // namespace lockstep
