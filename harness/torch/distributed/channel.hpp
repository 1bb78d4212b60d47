#pragma once

#include <unistd.h>

#include <functional>
#include <stdexcept>
#include <utility>

#include "harness/torch/distributed/message.hpp"

namespace lockstep {

/// An open file descriptor.
class Descriptor {
 public:
  /// Throws std::system_error for the -1 of a failed call.
  explicit Descriptor(int number);
  Descriptor(Descriptor&& other) noexcept : number_(std::exchange(other.number_, -1)) {}
  Descriptor& operator=(Descriptor&&) = delete;
  ~Descriptor() {
    if (number_ >= 0) close(number_);
  }

  [[nodiscard]] int get() const { return number_; }

 private:
  int number_;
};

/// One end of the socket between the leader and rank 0.
class Channel {
 public:
  struct Closed : std::runtime_error {
    Closed() : std::runtime_error("the connection between the leader and rank 0 was closed") {}
  };

  /// While a transfer waits, `on_idle` is called ten times a second, and may throw to give up.
  explicit Channel(Descriptor socket, std::function<void()> on_idle = [] {});

  void send(const Message& message) const;
  [[nodiscard]] Message receive() const;

 private:
  void transfer(bool sending, void* data, std::size_t bytes) const;

  Descriptor socket_;
  std::function<void()> on_idle_;
};

}  // namespace lockstep
