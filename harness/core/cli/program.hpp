#pragma once

#include <functional>

#include "harness/core/cli/console.hpp"
#include "harness/core/diff/side.hpp"
#include "harness/core/report/result.hpp"
#include "harness/core/system/machine.hpp"

namespace lockstep {

/// What a program adds to the core's verbs.
struct Program {
  /// The verbs that need LibTorch, if it has them. Returns the exit status.
  std::function<int(const Command&, Console&)> run_other_verb;
  std::function<Named<std::string>()> describe_environment = describe_machine;
  std::function<std::string(const std::exception&)> message_of = [](const std::exception& error) {
    return error.what();
  };
};

/// The one case of the verb `diff`. `functions` may have the "reference" and the "candidate", in place of the commands.
CaseResult run_diff(const Command& command, const Console& console, const Named<Launch>& functions = {});

/// Reads a command line, does what it says, and returns the exit status.
int run_program(const Program& program, const std::vector<std::string>& arguments);

}  // namespace lockstep
