#pragma once

#include "harness/core/report/result.hpp"

namespace lockstep {

/// The speeds in Google Benchmark's JSON, as github-action-benchmark and Bencher read it. They take the time of every
/// row and no counter, so each series has one row: its median time for a sample.
std::string as_google_benchmark(const Result& result);

}  // namespace lockstep
