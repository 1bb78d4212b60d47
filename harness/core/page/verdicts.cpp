#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <map>

#include "harness/core/page/chart.hpp"
#include "harness/core/page/sections.hpp"
#include "harness/core/report/json.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

using Json = nlohmann::json;

bool has_card(const Json& one) {
  return one.contains("first") || !one.value("warnings", Json::array()).empty() ||
         (!one.contains("settings") && !unjudged_in(one).empty()) || one.value("coarse", false) ||
         one.at("verdict") == "inconclusive" || one["verdict"] == "error";
}

bool is_of_a_scenario(const Json& one) {
  return one.contains("settings") && one.at("name").get<std::string>().find('/') != std::string::npos;
}

Markup chip(const Json& one, std::size_t number) {
  const std::string verdict = one.at("verdict");
  std::string detail = one.contains("resolution") ? fmt::format("{:.0e}", number_in(one["resolution"])) : "";
  if (one.contains("working_resolution"))
    detail = (one.value("coarse", false) ? "coarse: " : "") + as_share(number_in(one["working_resolution"]));
  if (one.contains("cause")) detail = one["cause"].at("id");
  const Markup link = has_card(one) ? markup(R"( href="#case-{}")", number) : Markup();
  return markup(R"(<a class="chip {}"{} title="{}&#10;{}{}">{} <small>{}</small></a>)", verdict, link, title_of(one),
                one.value("reason", ""),
                has_card(one) ? "" : fmt::format("{}", fmt::join(told(unjudged_in(one)), "\n")), verdict, detail);
}

/// Blue within the allowance and red past it, the darker the larger the error.
Markup heat_cell(const std::string& key, const Json& gap, bool parts, bool first) {
  if (gap.is_null()) return markup(R"(<td title="{}: not compared"></td>)", key);
  const double size = number_in(gap);
  const double share = size > 0 ? std::clamp((std::log10(size) + 17) / 17, 0.0, 1.0) : std::isnan(size) ? 1 : 0;
  return markup(R"html(<td class="{} {}" style="background:hsl({} {:.0f}%)" title="{}: {:.2g}"></td>)html",
                parts ? "parts" : "agrees", first ? "first" : "", parts ? "4 75%" : "208 60%",
                parts ? 72 - (27 * share) : 92 - (45 * share), key, size);
}

/// A row a step, and a column a tensor, in the order in which they are judged.
Markup heat_map(const Json& map, const std::string& first) {
  const Json& tensors = map.at("tensors");
  std::vector<std::pair<std::string, int>> kinds;
  for (const Json& tensor : tensors) {
    const std::string key = tensor.at("key");
    const std::string kind = key.substr(0, key.find('/'));
    if (kinds.empty() || kinds.back().first != kind) kinds.emplace_back(kind, 0);
    ++kinds.back().second;
  }
  Markup rows = markup("<tr><th></th>");
  for (const auto& [kind, count] : kinds) rows += markup("<th class=kind colspan={}><span>{}</span></th>", count, kind);
  for (std::size_t row = 0; const Json& step : map.at("steps")) {
    rows += markup("</tr><tr><th>step {}</th>", step.get<std::int64_t>());
    for (const Json& tensor : tensors) {
      const std::string key = tensor["key"];
      rows += heat_cell(key, tensor.at("gaps").at(row), tensor.at("parts").at(row), key == first);
    }
    ++row;
  }
  const auto left_out = map.value<std::int64_t>("left_out", 0);
  return markup(
      "<div class=scroll><table class=heat>{}</tr></table></div><p class=faint>A column a tensor{}; point at a cell "
      "for its name and error. Blue agrees, red diverges, and darker is further apart. The first tensor is "
      "outlined.</p>",
      rows, left_out > 0 ? fmt::format(", without {} more like them", left_out) : "");
}

/// The error of each tensor against its place in the two passes. One far below its allowance would take up the scale.
Markup depth_chart(const Json& depths, const Json& first) {
  Chart chart(Chart::Scale::Logarithmic);
  for (const auto& [field, style] :
       {std::pair{"reference_error", "reference"}, {"allowance", "runs"}, {"error", "candidate"}}) {
    std::vector<double> values;
    for (const Json& depth : depths)
      values.push_back(std::max(number_in(depth.at(field)), number_in(depth.at("allowance")) / 100));
    chart.line(values, style);
  }
  const auto is_first = [&](const Json& depth) { return depth.at("key") == first.at("cut").at("key"); };
  chart.mark(std::find_if(depths.begin(), depths.end(), is_first) - depths.begin(), "alarm");
  return markup(
      "<figure class=depths>{}</figure><p class=faint>The relative error of each layer, given the same inputs, through "
      "the forward pass and back. The candidate is orange, the reference in the same format blue, and the allowance "
      "grey. Errors below a hundredth of it are drawn at that. The red line marks <code>{}</code>.</p>",
      chart.svg("forward", "backward"), first.at("layer"));
}

Markup divergence(const Json& one) {
  const Json& cause = one.at("cause");
  const std::string tensor = one["first"].at("tensor");
  Markup body = markup("<p><b>{}</b> at step {}, {}. First tensor: <code>{}</code></p><p>{}</p>", cause.at("id"),
                       one["first"].at("step").get<std::int64_t>(), cause.value("phase", "in training"), tensor,
                       fmt::format("{}", fmt::join(cause.value("evidence", std::vector<std::string>()), " ")));
  if (one.contains("depths")) body += depth_chart(one["depths"], one["first"]);
  if (one.contains("map")) body += heat_map(one["map"], tensor);
  return body += markup("<p>{}</p>", cause.value("advice", ""));
}

}  // namespace

Markup verdict_matrix(const Contents& contents) {
  std::map<std::string, int> counts;
  std::map<std::string, std::map<std::string, Markup>> by_mode;
  for (std::size_t number = 0; const Json& one : contents.cases) {
    const std::string name = one.at("name");
    const std::size_t slash = name.find('/');
    if (is_of_a_scenario(one)) {
      ++counts[name.substr(0, slash)];
      by_mode[name.substr(slash + 1)][name.substr(0, slash)] += chip(one, number);
    }
    ++number;
  }
  // Those with the most cases come first, since the rest may have to be scrolled to.
  std::vector<std::string> scenarios;
  for (const auto& [scenario, count] : counts) scenarios.push_back(scenario);
  std::ranges::stable_sort(scenarios, std::greater(), [&](const std::string& scenario) { return counts[scenario]; });
  Markup rows;
  for (const std::string& scenario : scenarios) rows += markup("<th>{}</th>", scenario);
  for (auto& [mode, cells] : by_mode) {
    rows += markup("</tr><tr><th>{}</th>", mode);
    for (const std::string& scenario : scenarios) rows += markup("<td>{}</td>", cells[scenario]);
  }
  return by_mode.empty() ? Markup()
                         : markup("<div class=scroll><table class=matrix><tr><th></th>{}</tr></table></div>", rows);
}

Markup other_verdicts(const Contents& contents) {
  Markup rows;
  for (std::size_t number = 0; number < contents.cases.size(); ++number) {
    const Json& one = contents.cases[number];
    if (!is_of_a_scenario(one)) rows += markup("<tr><th>{}</th><td>{}</td></tr>", one.at("name"), chip(one, number));
  }
  return rows.source.empty() ? rows : markup("<table class=matrix>{}</table>", rows);
}

Markup findings(const Contents& contents) {
  Markup cards;
  for (std::size_t number = 0; number < contents.cases.size(); ++number) {
    const Json& one = contents.cases[number];
    if (!has_card(one)) continue;
    Markup body = one.contains("first") ? divergence(one) : markup("<p>{}</p>", one.value("reason", ""));
    if (one.contains("expected")) body += markup("<p class=faint>Expected: {}.</p>", one["expected"].at("what"));
    if (one.contains("judged_steps") && !one["judged_steps"].empty()) {
      body += markup("<p class=faint>Judged steps: {}.</p>",
                     fmt::format("{}", fmt::join(one["judged_steps"].get<std::vector<std::int64_t>>(), ", ")));
    }
    for (const std::string& line : told(unjudged_in(one))) {
      if (one.value("reason", "").find(line) == std::string::npos)
        body += markup("<p class=faint>Not judged: {}</p>", line);
    }
    for (const Json& note : one.value("notes", Json::array())) body += markup("<p class=faint>{}</p>", note);
    for (const Json& warning : one.value("warnings", Json::array())) body += markup("<p>Warning: {}</p>", warning);
    cards += markup(R"(<article id="case-{}"><h3>{} <span class="chip {}">{}</span></h3>{}<pre>{}</pre></article>)",
                    number, title_of(one), one["verdict"], one["verdict"], body, one.value("replay", ""));
  }
  return cards;
}

}  // namespace lockstep
