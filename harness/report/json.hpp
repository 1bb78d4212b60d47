#pragma once

#include <string>

#include "harness/report/result.hpp"

namespace lockstep {

/// Version 1 of the result format, which docs/command-line.md describes.
std::string as_json(const Result& result);
std::string as_json(const Listing& listing);

}  // namespace lockstep
