#include "harness/core/sources/python_runner.hpp"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/core/system/process.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/core/trace/layout.hpp"

namespace lockstep {

Producer python_runner(PythonTraining training, StoredSource* leader, Progress progress) {
  // A recorder of the first release writes version 1, and would give the same run whatever was asked of it.
  const auto reruns = std::make_shared<bool>(false);
  const auto offers = [reruns, leader](const Run& run) {
    return *reruns && run.repeat == 0 && (run.cuts || !run.variation.lowered) &&
           (leader != nullptr ? leader->offers(run.leader()) : run.variation.probe == 0);
  };
  const auto write = [=, training = std::move(training), progress = std::move(progress)](
                         const Run& run, const std::filesystem::path& folder) {
    Named<std::string> variables{
        {"LOCKSTEP_TRACE", folder},
        {"LOCKSTEP_FOLLOW", leader != nullptr ? leader->trace_of(run.leader())->folder().string() : ""},
        {"LOCKSTEP_RUN", nlohmann::json(run).dump()}};
    if (checkout()) {
      const char* path = std::getenv("PYTHONPATH");
      variables.set("PYTHONPATH", fmt::format("{}/python{}{}", checkout()->string(), path != nullptr ? ":" : "",
                                              path != nullptr ? path : ""));
    }
    progress(fmt::format("{} {}", training.label, run.folder()));
    require_success(run_process(training.command, variables), training.label);
    if (!std::filesystem::exists(folder / layout::kHeader))
      throw std::runtime_error(training.label + " wrote no trace; wrap its loop in lockstep.record");
    if (run.folder().empty()) *reruns = Trace(folder).header().version > 1;
  };
  return {.offers = offers, .write = write};
}

}  // namespace lockstep
