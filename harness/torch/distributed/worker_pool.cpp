#include "harness/torch/distributed/worker_pool.hpp"

#include <fmt/format.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
#include <system_error>
#include <thread>

namespace lockstep {
namespace {

constexpr int kLastLines = 6;

/// Listens on a free port of loopback, and returns the port. Rank 0 inherits the socket, so no one can take it first.
int listen_on_loopback(const Descriptor& socket) {
  sockaddr_in address{.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
  socklen_t length = sizeof address;
  auto* generic = reinterpret_cast<sockaddr*>(&address);
  if (bind(socket.get(), generic, length) != 0 || listen(socket.get(), SOMAXCONN) != 0 ||
      getsockname(socket.get(), generic, &length) != 0) {
    throw std::system_error(errno, std::generic_category(), "could not listen on loopback");
  }
  return ntohs(address.sin_port);
}

}  // namespace

WorkerPool::WorkerPool(int size, const std::optional<World>& given, std::chrono::seconds timeout)
    : size_(size), local_size_(given ? given->local_size : size), timeout_(timeout) {
  // Or it would start ranks of its own, and they too.
  if (std::getenv(kRankVariable) != nullptr) throw std::logic_error("main must call lockstep::serve_if_rank first");
  std::array<int, 2> ends{-1, -1};
  socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends.data());
  channel_.emplace(Descriptor(ends[0]), [this] { look_after_ranks(); });
  const Descriptor far_end(ends[1]);
  Named<std::string> variables{{kChannelVariable, std::to_string(far_end.get())}};
  if (given) {
    ranks_.push_back(std::make_unique<RankProcess>(0, variables, std::vector{far_end.get()}));
    return;
  }

  const Descriptor listener(socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  variables.merge({{kListenerVariable, std::to_string(listener.get())},
                   {"WORLD_SIZE", std::to_string(size)},
                   {"MASTER_ADDR", "127.0.0.1"},
                   {"MASTER_PORT", std::to_string(listen_on_loopback(listener))},
                   {"GLOO_SOCKET_IFNAME", "lo"},
                   {"NCCL_SOCKET_IFNAME", "lo"},
                   {"TORCHELASTIC_USE_AGENT_STORE", "False"}});
  for (int rank = 0; rank < size; ++rank) {
    variables.merge({{"RANK", std::to_string(rank)}, {"LOCAL_RANK", std::to_string(rank)}});
    ranks_.push_back(std::make_unique<RankProcess>(
        rank, variables, rank == 0 ? std::vector{far_end.get(), listener.get()} : std::vector<int>()));
  }
}

WorkerPool::~WorkerPool() {
  // Our own ranks are simply killed. Those of a given job must be told, or they would take it for a failure.
  if (failed() || std::ssize(ranks_) == size_) return;
  try {
    ask({.fields = {{"do", "quit"}}});
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): all results are out, and the ranks are gone
  }
}

Message WorkerPool::ask(const Message& request) {
  if (failed()) throw std::runtime_error("the job's ranks were lost earlier: " + failure_);
  deadline_ = std::chrono::steady_clock::now() + timeout_;
  try {
    channel_->send(request);
    return channel_->receive();
  } catch (const Channel::Closed&) {
    give_up(death_report());
  }
}

void WorkerPool::look_after_ranks() {
  for (const auto& rank : ranks_) rank->refresh();
  if (std::ranges::any_of(ranks_, &RankProcess::ended)) give_up(death_report());
  if (std::chrono::steady_clock::now() > deadline_) give_up(hang_report());
}

std::string WorkerPool::death_report() {
  // A dying process closes its sockets before it can be waited for, so its peers may be seen to end first.
  std::this_thread::sleep_for(std::chrono::milliseconds(500));
  for (const auto& rank : ranks_) rank->refresh();
  const auto innocence = [](const std::unique_ptr<RankProcess>& rank) {
    const bool lost_a_peer = rank->last_words(kLastLines).find("gloo/transport") != std::string::npos;
    return std::tuple{!rank->ended(), lost_a_peer, !rank->killed()};
  };
  const auto culprit = std::ranges::min_element(ranks_, {}, innocence);
  const bool elsewhere = std::ssize(ranks_) < size_ && std::get<1>(innocence(*culprit));
  return fmt::format("rank {} {}{}. Its last words:\n{}", culprit - ranks_.begin(), (*culprit)->fate(),
                     elsewhere ? " after it lost another rank, whose own output says why" : "",
                     (*culprit)->last_words(kLastLines));
}

std::string WorkerPool::hang_report() const {
  std::string report = fmt::format("the ranks did not answer within --timeout {}.", timeout_.count());
  const bool any_stopped = std::ranges::any_of(ranks_, &RankProcess::stopped);
  for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
    if (any_stopped && !ranks_[rank]->stopped()) continue;
    report += fmt::format("\nrank {} {}. Its last words: {}", rank, ranks_[rank]->fate(), ranks_[rank]->last_words(1));
  }
  return report;
}

void WorkerPool::give_up(const std::string& report) {
  failure_ = report.substr(0, report.find('\n'));
  ranks_.clear();
  throw std::runtime_error(report);
}

}  // namespace lockstep
