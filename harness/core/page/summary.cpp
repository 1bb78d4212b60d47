#include "harness/core/page/summary.hpp"

#include <fmt/format.h>

#include "harness/core/history/printers.hpp"
#include "harness/core/page/chart.hpp"
#include "harness/core/report/json.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

/// As a code span on one line, in which nothing is a link, a mention or a tag.
std::string literal(const std::string& text) {
  std::string span = "`";
  for (const char c : text) {
    if (c == '|') {
      span += "\u2502";  // a bar would end a table's cell, even here
    } else {
      span += c == '`' ? '\'' : static_cast<unsigned char>(c) < ' ' ? ' ' : c;
    }
  }
  return span + (text.empty() ? " `" : "`");
}

std::string trouble_of(const nlohmann::json& one) {
  if (!one.contains("first"))
    return literal(one.at("verdict").get<std::string>() + ": " + one.value("reason", "unexpected"));
  return fmt::format("diverged at step {} in {}: {}", one["first"].at("step").get<std::int64_t>(),
                     literal(one["first"].value("layer", one["first"].at("tensor").get<std::string>())),
                     literal(one.at("cause").at("id")));
}

}  // namespace

std::string as_markdown(const Contents& contents) {
  std::string troubles;
  std::string coarse;
  std::string unjudged;
  std::string speeds;
  for (const nlohmann::json& one : contents.cases) {
    if (!is_untroubled(one)) troubles += fmt::format("- {}: {}\n", literal(title_of(one)), trouble_of(one));
    if (one.value("coarse", false))
      coarse += fmt::format("- {}: {}\n", literal(title_of(one)), as_share(number_in(one.at("working_resolution"))));
    std::set<std::string_view> kinds;
    for (const Unjudged& entry : unjudged_in(one)) kinds.insert(name_of(entry.kind));
    if (!kinds.empty() && !one.contains("first"))
      unjudged += fmt::format("- {}: {}\n", literal(title_of(one)), fmt::join(kinds, ", "));
    if (!one.contains("speed")) continue;
    const nlohmann::json& speed = one["speed"];
    speeds += fmt::format("| {} | {} | {:.2f} |\n", literal(speed.value("series", title_of(one))),
                          compact(number_in(speed.at("samples_per_second"))), number_in(speed.at("speedup")));
  }
  for (const Trend& trend : contents.trends) {
    for (const Change& change : trend.changes) {
      if (!change.alarms) continue;
      troubles += fmt::format("- {} on {}: {}\n", literal(trend.series.name), literal(trend.series.machine),
                              literal(describe(trend, change)));
    }
  }
  std::string text = fmt::format("## lockstep\n\n{}\n", literal(tally_of(contents)));
  if (!troubles.empty()) text += "\n### Needs a look\n\n" + troubles;
  if (!coarse.empty()) text += "\n### Coarse passes, with their working resolution\n\n" + coarse;
  if (!unjudged.empty()) text += "\n### Not judged, by kind\n\n" + unjudged;
  if (!speeds.empty()) text += "\n### Speed\n\n| case | samples/s | × the reference |\n|---|--:|--:|\n" + speeds;
  return text;
}

}  // namespace lockstep
