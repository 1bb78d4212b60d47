#pragma once

#include <cstdint>
#include <lockstep/named.hpp>
#include <string>
#include <vector>

namespace lockstep {

struct Finished {
  int status;  ///< as a shell gives it
  std::string output;
};

enum class Errors : std::uint8_t { Captured, Shown };

/// Runs a program to its end, with some more variables. It is killed if this process ends first.
Finished run_process(const std::vector<std::string>& arguments, const Named<std::string>& variables = {},
                     Errors errors = Errors::Captured);

}  // namespace lockstep
