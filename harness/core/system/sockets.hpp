// Unix sockets in a folder, whose path may be longer than a socket's can.
#pragma once

#include <filesystem>
#include <string_view>

namespace lockstep {

/// For connections that keep the bounds of their messages. Throws std::system_error.
int listen_in(const std::filesystem::path& folder, const char* name);

/// One that nobody listens on, on loopback.
int free_port();

/// A stream to another process. Whatever fails throws std::runtime_error.
class Connection {
 public:
  Connection(const std::filesystem::path& folder, const char* name);
  Connection(const Connection&) = delete;
  Connection& operator=(const Connection&) = delete;
  ~Connection();

  void send(std::string_view bytes) const;
  void receive(void* into, std::size_t bytes) const;

 private:
  int socket_;
};

}  // namespace lockstep
