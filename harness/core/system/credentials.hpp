#pragma once

#include <string>
#include <vector>

namespace lockstep {

/// The tokens, keys and passwords in a shell command: the values of variables and flags that are named so, the
/// passwords of URLs and headers, and words that begin as a well-known service's tokens do.
std::vector<std::string> credentials_in(const std::string& command);

/// The command, with *** for each of those.
std::string without_credentials(const std::string& command);

/// A program's output, with *** also for these and for those in this process's environment.
std::string without_credentials(const std::string& output, std::vector<std::string> known);

}  // namespace lockstep
