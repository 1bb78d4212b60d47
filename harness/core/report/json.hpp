#pragma once

#include <nlohmann/json_fwd.hpp>
#include <string>

#include "harness/core/report/result.hpp"

namespace lockstep {

inline constexpr int kResultVersion = 1;

/// The result format, which docs/reports.md describes.
std::string as_json(const Result& result);
std::string as_json(const Listing& listing);

/// A number of a result, which may be "nan", "inf" or "-inf".
double number_in(const nlohmann::json& json);
/// Those of a stored case.
std::vector<Unjudged> unjudged_in(const nlohmann::json& one);

/// One check, as it stands in a result.
void to_json(nlohmann::json& json, const Judgement& check);
void from_json(const nlohmann::json& json, Judgement& check);

}  // namespace lockstep
