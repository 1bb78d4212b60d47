#include <algorithm>
#include <cmath>

#include "harness/core/page/chart.hpp"
#include "harness/core/page/sections.hpp"
#include "harness/core/report/json.hpp"

namespace lockstep {
namespace {

struct Timing {
  std::string name;
  const nlohmann::json* speed;
  double speedup;
  double low;
  double high;
};

Timing timing_of(const nlohmann::json& speed, const std::string& name) {
  const double speedup = number_in(speed.at("speedup"));
  const nlohmann::json quartiles = speed.value("speedup_quartiles", nlohmann::json::array({speedup, speedup}));
  return {.name = speed.value("series", name),
          .speed = &speed,
          .speedup = speedup,
          .low = number_in(quartiles.at(0)),
          .high = number_in(quartiles.at(1))};
}

/// On a logarithmic scale from `least` to `most`: a bar from 1 to the median, and a whisker over the quartiles.
Markup bar(const Timing& timing, double least, double most) {
  const auto x = [&](double ratio) { return 4 + (292 * std::log(ratio / least) / std::log(most / least)); };
  return markup(R"(<svg class=bar viewBox="0 0 300 16" role=img><path class={} d="M{:.1f} 8H{:.1f}"/>)"
                R"(<path class=whisker d="M{:.1f} 4v8v-4H{:.1f}v-4v8"/><path class=axis d="M{:.1f} 0v16"/></svg>)",
                timing.speedup < 1 ? "slower" : "faster", x(1), x(timing.speedup), x(timing.low), x(timing.high), x(1));
}

}  // namespace

Markup speed_table(const Contents& contents) {
  std::vector<Timing> timings;
  for (const nlohmann::json& one : contents.cases) {
    if (!one.contains("speed")) continue;
    timings.push_back(timing_of(one["speed"], title_of(one)));
    if (!one.contains("scaling")) continue;
    for (const nlohmann::json& point : one["scaling"]) timings.push_back(timing_of(point, title_of(one)));
  }
  if (timings.empty()) return {};
  const double least = std::min(0.5, std::ranges::min(timings, {}, &Timing::low).low);
  const double most = std::max(2.0, std::ranges::max(timings, {}, &Timing::high).high);
  Markup rows;
  for (const Timing& timing : timings) {
    const nlohmann::json& speed = *timing.speed;
    const std::string price =
        speed.contains("deterministic_ratio") ? fmt::format("{:.2f}×", number_in(speed["deterministic_ratio"])) : "";
    rows += markup(
        "<tr><th>{}</th><td>{}</td><td><b>{}×</b> <small>{} to {}</small></td><td>{}</td><td>{}</td><td>{}</td></tr>",
        timing.name, compact(number_in(speed.at("samples_per_second"))), compact(timing.speedup), compact(timing.low),
        compact(timing.high), bar(timing, least, most),
        speed.contains("peak_bytes") ? compact(number_in(speed["peak_bytes"])) + "B" : "", price);
  }
  return markup(
      "<div class=scroll><table class=speeds><tr><th></th><th>samples/s</th><th>speed-up</th><th></th>"
      "<th>peak memory</th><th>if deterministic</th></tr>{}</table></div>",
      rows);
}

}  // namespace lockstep
