#pragma once

#include "harness/core/page/contents.hpp"

namespace lockstep {

/// For the summary of a CI job: what needs a look, and the speeds.
std::string as_markdown(const Contents& contents);

}  // namespace lockstep
