#pragma once

#include "harness/core/page/contents.hpp"

namespace lockstep {

/// One page with no script and nothing to fetch.
std::string as_html(const Contents& contents);

}  // namespace lockstep
