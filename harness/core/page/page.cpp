#include "harness/core/page/page.hpp"

#include <set>

#include "harness/core/page/sections.hpp"

namespace lockstep {
namespace {

constexpr const char* kStyle = R"(
body { font: 14px/1.45 system-ui, sans-serif; color: #1c2530; background: #fff; max-width: 1200px; margin: 24px auto; padding: 0 20px }
h1 { margin: 0 } h2 { margin: 28px 0 2px } h3 { margin: 0 } p { margin: 6px 0; overflow-wrap: anywhere }
small, .faint, .change { color: #5b6672; font-size: 12px; font-weight: normal }
code, pre { font: 12px ui-monospace, monospace } pre { white-space: pre-wrap; overflow-wrap: anywhere; margin: 8px 0 0 }
table { border-collapse: collapse } th { text-align: left; font-weight: 600 } .scroll { overflow-x: auto }
.matrix th, .matrix td, .speeds th, .speeds td { padding: 3px 10px 3px 0; border-bottom: 1px solid #e8ebef }
.speeds td, .matrix th:first-child { white-space: nowrap }
.chip { display: block; padding: 1px 7px; margin: 1px 0; border-radius: 4px; font-size: 12px; white-space: nowrap; color: inherit; text-decoration: none; background: #eceff2 }
.chip small { color: inherit } h3 .chip { display: inline }
.identical { background: #bfe5cb } .equivalent { background: #dcf1e2 } .inconclusive { background: #ffe7a8 }
.diverged { background: #c62f25; color: #fff } .error { background: #5b2a86; color: #fff }
article { border: 1px solid #d7dce2; border-radius: 6px; padding: 12px 16px; margin: 10px 0 }
.heat { margin-top: 50px; border-collapse: separate; border-spacing: 0 1px } .heat th { font-size: 11px; font-weight: normal; white-space: nowrap; padding: 0 6px 0 0 }
.heat td { min-width: 5px; width: 14px; height: 15px; padding: 0 } .heat .first { box-shadow: inset 0 0 0 1px #000 }
.heat .kind { position: relative; min-width: 13px; padding: 0; height: 6px; border-left: 1px solid #5b6672 }
.kind span { position: absolute; bottom: 3px; left: 5px; transform: rotate(-60deg); transform-origin: 0 100%; font-size: 10px; line-height: 1 }
.figures { display: grid; grid-template-columns: repeat(auto-fill, minmax(270px, 1fr)); gap: 14px }
figure { margin: 0 } .depths { max-width: 560px } figcaption { font-weight: 600; overflow-wrap: anywhere } figcaption small { display: block }
svg path { fill: none; stroke-linejoin: round } svg text { font-size: 10px; fill: #5b6672 } .end { text-anchor: end }
.chart path { stroke-linecap: round } .axis { stroke: #aab2bb } .runs { stroke: #7c8794; stroke-width: 1.2 }
.reference { stroke: #9cc3e6; stroke-width: 4 } .candidate { stroke: #c25400; stroke-width: 1.2 } .level { stroke: #1668b3; stroke-width: 2.5 }
.change { stroke: #5b6672; stroke-dasharray: 3 } .alarm { stroke: #c62f25; stroke-width: 2; color: #c62f25; font-size: 12px }
.bar { width: 300px; height: 16px; display: block } .whisker { stroke: #1c2530 }
.faster { stroke: #7db4e3; stroke-width: 10 } .slower { stroke: #efb183; stroke-width: 10 }
)";

Markup section(const char* title, const char* key, const char* layout, const Markup& body) {
  if (body.source.empty()) return {};
  return markup(R"(<section><h2>{}</h2><p class=faint>{}</p><div class="{}">{}</div></section>)", title, key, layout,
                body);
}

Markup origins(const Contents& contents) {
  std::set<std::string> lines;
  for (const nlohmann::json& environment : contents.environments) {
    std::string line;
    for (const char* fact : {"machine", "libtorch", "driver", "commit", "time"}) {
      if (environment.contains(fact))
        line += fmt::format("{}{} {}", line.empty() ? "" : "; ", fact, environment[fact].get<std::string>());
    }
    lines.insert(line);
  }
  Markup all;
  for (const std::string& line : lines) all += markup("<p class=faint>{}</p>", line);
  return all;
}

}  // namespace

std::string as_html(const Contents& contents) {
  Markup body = markup("<h1>lockstep</h1><p>{}</p>", tally_of(contents));
  body += section("Verdicts",
                  "Beside a pass is its working resolution: the smallest relative error that it would have caught in "
                  "the format that ships.",
                  "", verdict_matrix(contents));
  body += section("Verdicts on traces, scripts and saved calls", "", "", other_verdicts(contents));
  body += section("What did not pass", "", "", findings(contents));
  body += section("Speed", "Over the reference in the same run: medians and quartiles, on a logarithmic scale.", "",
                  speed_table(contents));
  body += section("History", "Samples a second in each run, the levels that fit them, and the changes between.",
                  "figures", history_charts(contents));
  body += section(
      "Loss",
      "The reference is blue and the candidate orange. In a check, both take each step from the candidate's state.",
      "figures", loss_curves(contents));
  body += section("Where it ran", "", "", origins(contents));
  return markup(R"(<!doctype html>
<html lang=en><head><meta charset=utf-8><meta name=viewport content="width=device-width, initial-scale=1">
<meta http-equiv=Content-Security-Policy content="default-src 'none'; style-src 'unsafe-inline'">
<title>lockstep: {}</title><style>{}</style></head>
<body>{}</body></html>
)",
                tally_of(contents), Markup{kStyle}, body)
      .source;
}

}  // namespace lockstep
