#include "harness/core/trace/pulses.hpp"

#include <fmt/format.h>

#include <cmath>
#include <fstream>

#include "harness/core/trace/json_text.hpp"

namespace lockstep {
namespace {

constexpr double kNoNumber = NAN;

void add_rank(const nlohmann::json& own, Pulses& pulses) {
  const std::size_t step = pulses.losses.size() - 1;
  pulses.skipped.back() = pulses.skipped.back() || own.at("skipped");
  pulses.repeats.back() = pulses.repeats.back() || own.at("repeats");
  if (!own.at("finite") && !pulses.non_finite) pulses.non_finite = step;
  for (const auto& item : own.at("inputs").items()) {
    std::vector<Pulses::Samples>& samples = pulses.inputs[item.key()];
    samples.resize(step + 1);
    samples.back().sum += item.value().at(0).get<double>();
    samples.back().squares += item.value().at(1).get<double>();
    samples.back().count += item.value().at(2).get<double>();
  }
  for (const auto& item : own.at("kinds").items()) {
    std::vector<std::uint32_t>& kinds = pulses.kinds[item.key()];
    kinds.resize(step + 1);
    kinds.back() += item.value().get<std::uint32_t>();
  }
}

void add_step(const std::vector<nlohmann::json>& ranks, Pulses& pulses) {
  double loss = 0;
  double with_loss = 0;  // of a pipeline's stages, only the last has one
  double gradient = 0;
  double stride = 0;
  for (const nlohmann::json& own : ranks) {
    loss += own.value("loss", 0.0);
    with_loss += own.contains("loss") ? 1 : 0;
    gradient = std::hypot(gradient, own.value("gradient", kNoNumber));
    stride = std::hypot(stride, own.value("stride", kNoNumber));
  }
  pulses.losses.push_back(with_loss > 0 ? loss / with_loss : kNoNumber);
  pulses.gradients.push_back(gradient);
  pulses.strides.push_back(stride);
  pulses.skipped.push_back(false);
  pulses.repeats.push_back(false);
  pulses.ends_late.push_back(ranks.front().at("ends_late"));
  pulses.rates.emplace_back();
  for (const nlohmann::json& rate : ranks.front().at("rates"))
    pulses.rates.back().push_back(rate.is_null() ? kNoNumber : rate.get<double>());
  for (const nlohmann::json& own : ranks) add_rank(own, pulses);
}

}  // namespace

std::filesystem::path Pulses::file_of(const std::filesystem::path& folder, std::int64_t rank) {
  return folder / fmt::format("pulses-{}", rank);
}

Pulses Pulses::read(const std::filesystem::path& folder) {
  std::vector<std::ifstream> files;
  while (std::filesystem::exists(file_of(folder, std::ssize(files))))
    files.emplace_back(file_of(folder, std::ssize(files)));
  Pulses pulses;
  while (!files.empty()) {
    std::vector<nlohmann::json> ranks;
    for (std::ifstream& file : files) {
      if (std::string line; std::getline(file, line) && !file.eof()) ranks.push_back(parse_object(line));
    }
    if (ranks.size() < files.size()) break;
    add_step(ranks, pulses);
  }
  for (auto& item : pulses.inputs) item.second.resize(pulses.losses.size());
  for (auto& item : pulses.kinds) item.second.resize(pulses.losses.size());
  if (std::ifstream place(folder / "other-training"); place) std::getline(place, pulses.other_training.emplace());
  return pulses;
}

}  // namespace lockstep
