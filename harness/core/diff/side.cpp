#include "harness/core/diff/side.hpp"

#include <poll.h>
#include <sys/socket.h>

#include <nlohmann/json.hpp>
#include <regex>

#include "harness/core/system/credentials.hpp"

namespace lockstep {

namespace {

/// Until the caller has an answer. python/lockstep/_diff.py ends an overdue call at the signal.
void await_answer(int channel, const Job& job) {
  for (pollfd wanted{.fd = channel, .events = POLLIN}; poll(&wanted, 1, 100) <= 0;) {
    throw_if_interrupted();
    if (!job.is_overdue()) continue;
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

Launch in_caller(int channel, std::string function) {
  return [channel, function = std::move(function)](const Job& job) {
    nlohmann::json request{{"function", function}};
    for (const auto& [name, value] : job.variables) request["variables"][name] = value;
    const std::string line = request.dump() + "\n";
    send(channel, line.data(), line.size(), MSG_NOSIGNAL);
    await_answer(channel, job);
    std::string answer;
    for (char next = 0; next != '\n'; answer += next) {
      // Without its caller, this process has nothing left to do but to clean up.
      if (recv(channel, &next, 1, 0) != 1) throw Interrupted{SIGTERM};  // NOLINT(bugprone-std-exception-baseclass)
    }
    const nlohmann::json fields = nlohmann::json::parse(answer);
    return Finished{.status = fields.at("status"), .output = without_credentials(fields.at("output"), {})};
  };
}

}  // namespace lockstep
