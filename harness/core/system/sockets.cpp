#include "harness/core/system/sockets.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include "harness/core/system/job.hpp"

namespace lockstep {
namespace {

int socket_in(const std::filesystem::path& folder, const char* name, int type,
              int (*attach)(int, const sockaddr*, socklen_t)) {
  const int place = open(folder.c_str(), O_PATH | O_CLOEXEC);
  sockaddr_un address{.sun_family = AF_UNIX};
  fmt::format_to(std::begin(address.sun_path), "/proc/self/fd/{}/{}", place, name);
  const int made = socket(AF_UNIX, type | SOCK_CLOEXEC, 0);
  const bool attached = attach(made, reinterpret_cast<sockaddr*>(&address), sizeof address) == 0;
  const int problem = errno;
  close(place);
  if (attached) return made;
  close(made);
  throw std::system_error(problem, std::generic_category(), "could not use the socket " + (folder / name).string());
}

}  // namespace

int listen_in(const std::filesystem::path& folder, const char* name) {
  const int listener = socket_in(folder, name, SOCK_SEQPACKET, bind);
  listen(listener, SOMAXCONN);
  return listener;
}

int free_port() {
  const int probe = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t size = sizeof address;
  std::ignore = bind(probe, reinterpret_cast<sockaddr*>(&address), size);
  getsockname(probe, reinterpret_cast<sockaddr*>(&address), &size);
  close(probe);
  return ntohs(address.sin_port);
}

Connection::Connection(const std::filesystem::path& folder, const char* name)
    : socket_(socket_in(folder, name, SOCK_STREAM, connect)) {}

Connection::~Connection() { close(socket_); }

// If the other end has gone, `receive` says so.
void Connection::send(std::string_view bytes) const { ::send(socket_, bytes.data(), bytes.size(), MSG_NOSIGNAL); }

void Connection::receive(void* into, std::size_t bytes) const {
  for (std::size_t done = 0; done < bytes;) {
    const ssize_t count = recv(socket_, static_cast<char*>(into) + done, bytes - done, 0);
    const bool failed = count == 0 || (count < 0 && errno != EINTR);
    throw_if_interrupted();
    if (failed) throw std::runtime_error("the process at the other end of a socket has gone");
    done += std::max<ssize_t>(0, count);
  }
}

}  // namespace lockstep
