#include "harness/core/report/markup.hpp"

#include "harness/core/trace/json_text.hpp"

namespace lockstep {

std::string escaped(const std::string& text) {
  std::string safe;
  for (const char c : as_utf8(text)) {
    if (std::string_view("<>&\"").find(c) != std::string_view::npos) {
      safe += fmt::format("&#{};", static_cast<int>(c));
    } else {
      safe += static_cast<unsigned char>(c) < ' ' && c != '\n' && c != '\t' ? '?' : c;  // XML has no control characters
    }
  }
  return safe;
}

}  // namespace lockstep
