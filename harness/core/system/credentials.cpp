#include "harness/core/system/credentials.hpp"

#include <unistd.h>

#include <algorithm>
#include <regex>

namespace lockstep {
namespace {

/// A shorter value would be found in any output.
constexpr std::size_t kShortestSought = 4;
constexpr const char* kHidden = "***";

/// By its last word, so that --tokenizer, --max-tokens, --key-dim and --pad-token stay readable.
bool names_a_credential(const std::string& name) {
  static const std::regex kSecret(
      "secret(?![a-z])|(token|secret|passw(or)?d|passphrase|credentials?|signature|(^|[-_.])(auth|pass|pat|dsn|sig)|_"
      "pwd|"
      "(^|[-_.]|api|access|private)key([-_]?id)?|webhook(_url)?)s?$",
      std::regex::icase);
  static const std::regex kOfAModel(
      "(tokens|keys|(text|label|input|output|target|image|data|sort|prompt|metric|state|model|cache)[-_.]?key|(^|[-_.])"
      "(bos|eos|pad|unk|sep|cls|mask|stop|start|end|per|placeholder|"
      "initializer|class)[-_.]token|(one|two|single|multi|forward|backward)[-_.]pass)$",
      std::regex::icase);
  static const std::regex kOfAService("(^|[-_.])(hf|hub|api|access|auth|private|secret)[-_.]?(token|key)s$",
                                      std::regex::icase);
  return std::regex_search(name, kOfAService) ||
         (std::regex_search(name, kSecret) && !std::regex_search(name, kOfAModel));
}

/// Where the value of the shell word at `begin` ends. Quotes may hold spaces.
std::size_t end_of_word(const std::string& text, std::size_t begin) {
  std::size_t end = begin;
  for (char quote = 0; end < text.size(); ++end) {
    const char next = text[end];
    if (quote == 0 && std::string_view(" \t\n;&|)<>").find(next) != std::string_view::npos) break;
    if (next == '\\' && quote != '\'') {
      ++end;
    } else if (next == quote) {
      quote = 0;
    } else if (quote == 0 && (next == '"' || next == '\'')) {
      if (text.find(next, end + 1) == std::string::npos) break;  // it closes one that began before the name
      quote = next;
    }
  }
  return std::min(end, text.size());
}

/// The places of the credentials, from the first on. They do not overlap.
std::vector<std::pair<std::size_t, std::size_t>> places_in(const std::string& text) {
  // The repetitions are bounded, since std::regex recurses for each character.
  static const std::regex kNamed(
      R"((--[\w.-]{1,80}|\b[A-Z]{1,40}[._][A-Z._]{1,40})[ \t]{1,20}(?!-)|([\w.-]{1,80})(=|\\?["']: ?)|[{,] ?([\w.-]{1,80}): ?)");
  static const std::regex kRecognised(
      R"(://[^/\s:@]{0,200}:(?!\d{1,5}/)(\S{1,500})@|https?://([^/\s:@]{16,500})@|(?:[Bb]earer|[Bb]asic|: [Tt]oken|[Aa][Pp][Ii]-[Kk]ey:) ([\w.~+/=-]{8,2000})|)"
      R"(\b((?:hf_|gh[pousr]_)[A-Za-z0-9]{20,200}|(?:sk-|github_pat_|glpat-|xox[abp]-|wandb_v1_)[\w-]{20,300}|(?:AKIA|ASIA)[A-Z0-9]{16}))");
  std::vector<std::pair<std::size_t, std::size_t>> found;
  for (std::sregex_iterator match(text.begin(), text.end(), kNamed); match != std::sregex_iterator(); ++match) {
    const std::size_t begin = match->position() + match->length();
    const std::size_t end = end_of_word(text, begin);
    const std::size_t first = text.find_first_not_of('"', begin);
    // A value that the shell fills in is no secret itself.
    if (names_a_credential(match->str(1) + match->str(2) + match->str(4)) && first < end && text[first] != '$')
      found.emplace_back(begin, end);
  }
  for (std::sregex_iterator match(text.begin(), text.end(), kRecognised); match != std::sregex_iterator(); ++match) {
    for (std::size_t group = 1; group < match->size(); ++group) {
      if ((*match)[group].matched)
        found.emplace_back(match->position(group), match->position(group) + match->length(group));
    }
  }
  std::ranges::sort(found);
  std::vector<std::pair<std::size_t, std::size_t>> apart;
  for (const auto& place : found) {
    if (apart.empty() || place.first >= apart.back().second) apart.push_back(place);
    apart.back().second = std::max(apart.back().second, place.second);
  }
  return apart;
}

}  // namespace

std::vector<std::string> credentials_in(const std::string& command) {
  std::vector<std::string> values;
  for (const auto& [begin, end] : places_in(command)) {
    std::string& value = values.emplace_back(command, begin, end - begin);
    std::erase_if(value, [](char each) { return each == '"' || each == '\'' || each == '\\'; });
  }
  return values;
}

std::string without_credentials(const std::string& command) {
  std::string text;
  std::size_t taken = 0;
  for (const auto& [begin, end] : places_in(command)) {
    text += command.substr(taken, begin - taken) + kHidden;
    taken = end;
  }
  return text + command.substr(taken);
}

std::string without_credentials(const std::string& output, std::vector<std::string> known) {
  for (char** variable = environ; *variable != nullptr; ++variable) {
    const std::string entry = *variable;
    const std::size_t sign = entry.find('=');
    if (names_a_credential(entry.substr(0, sign))) known.push_back(entry.substr(sign + 1));
  }
  std::string text = output;
  for (const std::string& value : known) {
    for (std::size_t place = 0;
         value.size() >= kShortestSought && (place = text.find(value, place)) != std::string::npos; ++place)
      text.replace(place, value.size(), kHidden);
  }
  return without_credentials(text);
}

}  // namespace lockstep
