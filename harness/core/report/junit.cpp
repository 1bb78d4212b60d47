#include "harness/core/report/junit.hpp"

#include <fmt/format.h>

#include <map>

#include "harness/core/report/markup.hpp"
#include "harness/core/report/terminal.hpp"

namespace lockstep {
namespace {

const char* element_for(Verdict verdict) {
  if (passes(verdict)) return "system-out";
  if (verdict == Verdict::Diverged) return "failure";
  return verdict == Verdict::Skipped ? "skipped" : "error";
}

}  // namespace

std::string as_junit(const Result& result) {
  std::string body = "  <properties>\n";
  for (const auto& [name, value] : result.environment) {
    body += fmt::format("    <property name=\"{}\" value=\"{}\"/>\n", escaped(name), escaped(value));
  }
  body += "  </properties>\n";

  std::map<std::string, int> counts;
  for (const CaseResult& one : result.cases) {
    // A known failure is not shown as a pass.
    const bool known = one.expectation && one.expectation->known_failure && one.expectation->met;
    const Verdict verdict = known ? Verdict::Skipped : counted(one);
    const std::string element = element_for(verdict);
    ++counts[element];
    const std::string text = as_text(one);
    const std::string message =
        fmt::format(" message=\"{}\"", escaped(one.reason.empty() ? text.substr(0, text.find('\n')) : one.reason));
    body += fmt::format(
        "  <testcase classname=\"lockstep\" name=\"{}\" time=\"{:.3f}\">\n    <{}{}>{}</{}>\n  </testcase>\n",
        escaped(one.fault.empty() ? one.name : one.name + " with " + one.fault), one.seconds, element,
        passes(verdict) ? "" : message, escaped(text), element);
  }
  return fmt::format(
      "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites>\n"
      "<testsuite name=\"lockstep\" tests=\"{}\" failures=\"{}\" errors=\"{}\" skipped=\"{}\">\n{}</testsuite>\n"
      "</testsuites>\n",
      result.cases.size(), counts["failure"], counts["error"], counts["skipped"], body);
}

}  // namespace lockstep
