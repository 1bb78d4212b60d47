#include "harness/core/report/google_benchmark.hpp"

#include "harness/core/trace/json_text.hpp"

namespace lockstep {

std::string as_google_benchmark(const Result& result) {
  nlohmann::ordered_json json{
      {"context", {{"date", result.environment["time"]}, {"caches", nlohmann::ordered_json::array()}}},
      {"benchmarks", nlohmann::ordered_json::array()}};
  for (const auto& [name, value] : result.environment) json["context"][name] = value;
  for (const Speed& speed : result.speeds()) {
    const double nanoseconds = 1e9 / speed.samples_per_second.median;
    json["benchmarks"].push_back({{"name", speed.series},
                                  {"run_type", "iteration"},
                                  {"iterations", speed.repetitions},
                                  {"threads", 1},
                                  {"real_time", nanoseconds},
                                  {"cpu_time", nanoseconds},
                                  {"time_unit", "ns"}});
  }
  return text_of(json);
}

}  // namespace lockstep
