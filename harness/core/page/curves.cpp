#include <algorithm>

#include "harness/core/history/printers.hpp"
#include "harness/core/page/chart.hpp"
#include "harness/core/page/sections.hpp"
#include "harness/core/report/json.hpp"

namespace lockstep {
namespace {

/// Of each series, so that the page of a long history stays small.
constexpr std::size_t kRunsShown = 365;

/// Returns the number of steps.
std::size_t add_losses(Chart& chart, const nlohmann::json& sides) {
  for (const char* side : {"reference", "candidate"}) {
    std::vector<double> losses;
    for (const nlohmann::json& loss : sides.at(side)) losses.push_back(number_in(loss));
    chart.line(losses, side);
  }
  return sides["reference"].size();
}

Markup loss_figure(const nlohmann::json& one) {
  Chart chart;
  std::size_t steps = 0;
  std::string caption;
  if (one.contains("learning")) {
    for (const nlohmann::json& seed : one["learning"].at("curves")) steps = add_losses(chart, seed);
    caption = "free runs: " + one["learning"].at("answer").get<std::string>();
  } else if (one.contains("losses")) {
    steps = add_losses(chart, one["losses"]);
    if (const auto every = one["losses"].value<std::size_t>("every", 0); every > 0) {
      for (const std::size_t step : one.at("judged_steps")) chart.mark(step / every, "change", /*before=*/false);
      if (one.contains("first")) chart.mark(one["first"].at("step").get<std::size_t>() / every, "alarm", false);
      caption = "dashed: the steps that got the full checks";
      steps *= every;
    }
  }
  if (steps == 0) return {};
  return markup("<figure><figcaption>{} <small>{}</small></figcaption>{}</figure>", title_of(one), caption,
                chart.svg("step 0", std::to_string(steps - 1)));
}

Markup history_figure(const Trend& trend) {
  const std::vector<TimedRun>& runs = trend.series.runs;
  const std::size_t first = runs.size() - std::min(runs.size(), kRunsShown);
  Chart chart;
  std::vector<double> rates;
  for (std::size_t run = first; run < runs.size(); ++run) rates.push_back(runs[run].rate);
  chart.line(rates, "runs");
  for (const Level& level : trend.levels) {
    const std::size_t begin = std::max(level.begin, first);
    if (level.end > begin) chart.line(std::vector(level.end - begin, level.rate), "level", begin - first);
  }
  Markup changes;
  for (const Change& change : trend.changes) {
    const char* style = change.alarms ? "alarm" : "change";
    if (change.run > first) chart.mark(change.run - first, style);
    changes += markup("<p class={}>{}</p>", style, describe(trend, change));
  }
  return markup("<figure><figcaption>{} <small>{}</small></figcaption>{}{}</figure>", trend.series.name,
                trend.series.machine,
                chart.svg(iso_time(runs[first].time).substr(0, 10), iso_time(runs.back().time).substr(0, 10)), changes);
}

}  // namespace

Markup loss_curves(const Contents& contents) {
  Markup figures;
  for (const nlohmann::json& one : contents.cases) figures += loss_figure(one);
  return figures;
}

Markup history_charts(const Contents& contents) {
  std::vector<const Trend*> trends;
  for (const Trend& trend : contents.trends) trends.push_back(&trend);
  std::ranges::stable_sort(trends, {},
                           [](const Trend* trend) { return std::pair{!trend->alarms(), trend->changes.empty()}; });
  Markup figures;
  for (const Trend* trend : trends) figures += history_figure(*trend);
  return figures;
}

}  // namespace lockstep
