#include "harness/torch/distributed/channel.hpp"

#include <ATen/ATen.h>
#include <poll.h>
#include <sys/socket.h>

#include <cerrno>
#include <system_error>

namespace lockstep {

Descriptor::Descriptor(int number) : number_(number) {
  if (number < 0) throw std::system_error(errno, std::generic_category(), "could not set up the ranks");
}

Channel::Channel(Descriptor socket, std::function<void()> on_idle)
    : socket_(std::move(socket)), on_idle_(std::move(on_idle)) {}

void Channel::transfer(bool sending, void* data, std::size_t bytes) const {
  for (auto* next = static_cast<char*>(data); bytes > 0;) {
    const ssize_t moved = sending ? ::send(socket_.get(), next, bytes, MSG_DONTWAIT | MSG_NOSIGNAL)
                                  : ::recv(socket_.get(), next, bytes, MSG_DONTWAIT);
    if (moved > 0) {
      next += moved;
      bytes -= moved;
      continue;
    }
    if (moved == 0 || (errno != EAGAIN && errno != EINTR)) throw Closed();
    pollfd ready{.fd = socket_.get(), .events = static_cast<short>(sending ? POLLOUT : POLLIN)};
    if (poll(&ready, 1, 100) <= 0) on_idle_();
  }
}

void Channel::send(const Message& message) const {
  const at::Tensor bytes = message.encoded();
  std::int64_t length = bytes.numel();
  transfer(true, &length, sizeof length);
  transfer(true, bytes.data_ptr(), length);
}

Message Channel::receive() const {
  std::int64_t length = 0;
  transfer(false, &length, sizeof length);
  const at::Tensor bytes = at::empty({length}, at::kByte);
  transfer(false, bytes.data_ptr(), length);
  return Message::decoded(bytes);
}

}  // namespace lockstep
