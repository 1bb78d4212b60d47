#include "harness/torch/recorder/request.hpp"

#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <iostream>
#include <nlohmann/json.hpp>
#include <thread>

#include "harness/torch/gpu/gpu.hpp"
#include "harness/torch/train/errors.hpp"
#include "harness/torch/train/kept_generator.hpp"

namespace lockstep {
namespace {

/// So that the command's shell does not start the next one meanwhile.
constexpr std::chrono::seconds kTimeToBeKilled(20);

std::optional<nlohmann::json>& pending_request() {
  static std::optional<nlohmann::json> request;
  return request;
}

void offer_request(const std::string& text) {
  const nlohmann::json request = nlohmann::json::parse(text, nullptr, /*allow_exceptions=*/false);
  if (!request.is_object()) return;
  pending_request() = request;
  if (request.contains("seed")) at::manual_seed(request["seed"].get<std::uint64_t>());
}

/// `diff` shows the end of a failed run's output, which LibTorch's backtrace would fill.
[[noreturn]] void say_why_and_abort() {
  try {
    if (std::current_exception()) throw;
  } catch (const std::exception& error) {
    std::cerr << "uncaught exception: " << message_of(error) << "\n";
  } catch (...) {  // NOLINT(bugprone-empty-catch): it has no message
  }
  std::abort();
}

/// Before `main`, since a Recorder comes too late to seed the weights.
const bool kHasReadTheEnvironment = [] {
  const char* text = std::getenv("LOCKSTEP_RUN");
  if (text == nullptr) return false;
  offer_request(text);
  std::set_terminate(say_why_and_abort);
  return true;
}();

}  // namespace

std::optional<Request> Request::take() {
  const std::optional<nlohmann::json> json = std::exchange(pending_request(), std::nullopt);
  if (!json) return std::nullopt;
  return Request{.run = json->get<Run>(),
                 .trace = json->value("trace", ""),
                 .follow = json->value("follow", ""),
                 .timing = json->value("timing", ""),
                 .done = json->value("done", ""),
                 .beat = json->value("beat", ""),
                 .steps = json->value("steps", kDefaultSteps)};
}

void Request::leave() const {
  if (done.empty()) throw EarlyExit();  // NOLINT(bugprone-std-exception-baseclass): see EarlyExit
  std::cout.flush();
  std::fflush(nullptr);
  std::ofstream(done).close();
  std::this_thread::sleep_for(kTimeToBeKilled);
  std::_Exit(0);
}

void call_under(const std::string& request, const std::function<void()>& training) {
  const KeptGenerator generator(gpu::count() > 0 ? at::Device(at::kCUDA, 0) : at::Device(at::kCPU));
  const auto withdraw_request = c10::make_scope_exit([] { pending_request().reset(); });
  offer_request(request);
  pending_request().value().erase("done");
  try {
    training();
  } catch (const EarlyExit&) {  // NOLINT(bugprone-empty-catch): it has taken its steps
  }
}

}  // namespace lockstep
