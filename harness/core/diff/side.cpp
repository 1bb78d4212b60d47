#include "harness/core/diff/side.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <nlohmann/json.hpp>
#include <regex>

#include "harness/core/system/credentials.hpp"

namespace lockstep {

namespace {

/// Until the caller has an answer. python/lockstep/_diff.py ends an overdue call at the signal.
void await_answer(int channel, const std::function<bool()>& is_overdue) {
  for (pollfd wanted{.fd = channel, .events = POLLIN}; poll(&wanted, 1, 100) <= 0;) {
    throw_if_interrupted();
    if (!is_overdue()) continue;
    ucred caller{};
    socklen_t size = sizeof caller;
    if (getsockopt(channel, SOL_SOCKET, SO_PEERCRED, &caller, &size) == 0 && caller.pid > 0) kill(caller.pid, SIGUSR2);
    return;
  }
}

}  // namespace

Launch in_shell(std::string command) {
  // A command that sets its own path would lose the recorder.
  static const std::regex kOwnPath(R"((^|[\s;&(])PYTHONPATH=)");
  command = std::regex_replace(command, kOwnPath, "$&\"$$LOCKSTEP_RECORDER\":");
  return [command = std::move(command)](Job job) {
    job.command = command;
    Finished finished = run_job(job);
    finished.output = without_credentials(finished.output, credentials_in(command));
    return finished;
  };
}

nlohmann::json ask_caller(int channel, const nlohmann::json& request, const std::function<bool()>& is_overdue) {
  const std::string line = request.dump() + "\n";
  send(channel, line.data(), line.size(), MSG_NOSIGNAL);
  await_answer(channel, is_overdue);
  std::string answer;
  for (std::array<char, 4096> piece{}; !answer.ends_with('\n');) {
    const ssize_t length = recv(channel, piece.data(), piece.size(), 0);
    // Without its caller, this process has nothing left to do but to clean up.
    if (length <= 0) throw Interrupted{SIGTERM};  // NOLINT(bugprone-std-exception-baseclass)
    answer.append(piece.data(), static_cast<std::size_t>(length));
  }
  return nlohmann::json::parse(answer);
}

Launch in_caller(int channel, std::string function) {
  return [channel, function = std::move(function)](const Job& job) {
    nlohmann::json request{{"function", function}};
    for (const auto& [name, value] : job.variables) request["variables"][name] = value;
    const nlohmann::json fields = ask_caller(channel, request, job.is_overdue);
    return Finished{.status = fields.at("status"), .output = without_credentials(fields.at("output"), {})};
  };
}

}  // namespace lockstep
