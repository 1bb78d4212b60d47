#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "harness/report/result.hpp"

namespace lockstep {

/// Version 1 of the result format, which docs/command-line.md describes.
std::string as_json(const Result& result);
std::string as_json(const Listing& listing);

/// One check, as it stands in a result.
void to_json(nlohmann::json& json, const Judgement& check);
void from_json(const nlohmann::json& json, Judgement& check);

}  // namespace lockstep
