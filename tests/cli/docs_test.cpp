// Runs each line of the ```sh blocks in the manual that begins with ./lockstep. One that is meant to fail ends in
// "# exits N".

#include <regex>
#include <set>
#include <sstream>

#include "harness/core/system/files.hpp"
#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

std::vector<std::string> texts_in(const char* folder, const char* extension) {
  std::vector<std::string> texts;
  for (const auto& file : std::filesystem::directory_iterator(std::filesystem::path(kSourceFolder) / folder)) {
    if (file.is_regular_file() && file.path().string().ends_with(extension))
      texts.push_back(read_file(file, 1'000'000));
  }
  return texts;
}

/// The fenced blocks of that language in the manual.
std::vector<std::string> blocks_of(const std::string& language) {
  std::vector<std::string> blocks;
  const std::string fence = "```" + language + "\n";
  for (const char* folder : {".", "docs"}) {
    for (const std::string& page : texts_in(folder, ".md")) {
      for (std::size_t begin = 0; (begin = page.find(fence, begin)) != std::string::npos;) {
        begin += fence.size();
        blocks.push_back(page.substr(begin, page.find("```", begin) - begin));
      }
    }
  }
  return blocks;
}

std::set<std::string> documented_commands() {
  std::set<std::string> commands;
  for (const std::string& block : blocks_of("sh")) {
    std::istringstream lines(block);
    for (std::string line; std::getline(lines, line);) {
      // A bare `check` is the sum of the tests labelled `case`.
      if (line.starts_with("./lockstep ") && !line.starts_with("./lockstep check  ")) commands.insert(line);
    }
  }
  return commands;
}

TEST(Snippets, AreTakenFromTheExamplesThatAreBuiltAndRun) {
  std::string examples;
  for (const char* folder : {"examples", "examples/loops"}) {
    for (const std::string& text : texts_in(folder, "")) examples += text;
  }
  for (const char* language : {"cpp", "cmake"}) {
    EXPECT_FALSE(blocks_of(language).empty());
    for (const std::string& block : blocks_of(language)) {
      std::istringstream lines(block);
      for (std::string line; std::getline(lines >> std::ws, line);)
        EXPECT_NE(examples.find(line + "\n"), std::string::npos) << line;
    }
  }
}

std::set<std::string> flags_in(const std::string& text) {
  static const std::regex kFlag("--[a-z][a-z-]+");
  return {std::sregex_token_iterator(text.begin(), text.end(), kFlag), std::sregex_token_iterator()};
}

TEST(Help, EveryFlagOfEveryVerbIsInTheManual) {
  std::string manual;
  for (const std::string& page : texts_in("docs", ".md")) manual += page;
  const std::set<std::string> documented = flags_in(manual);
  for (const char* verb : {"list", "check", "selftest", "bench", "history", "report", "record", "compare", "diff",
                           "bisect", "upgrade", "replay"}) {
    const std::string help = run(verb + std::string(" --help")).out;
    EXPECT_SAYS(help, verb);
    for (const std::string& flag : flags_in(help)) EXPECT_TRUE(documented.contains(flag)) << verb << " " << flag;
  }
}

class Manual : public testing::TestWithParam<std::string> {};

TEST_P(Manual, CommandExitsAsItSays) {
  std::smatch stated;
  const int expected = std::regex_search(GetParam(), stated, std::regex("# exits (\\d+)")) ? std::stoi(stated[1]) : 0;
  const Exited outcome = Shell(std::string("cp -r '") + kSourceFolder + "/results' . && " + GetParam()).wait();
  EXPECT_EQ(outcome.status, expected) << outcome.out << outcome.err;
}

INSTANTIATE_TEST_SUITE_P(Docs, Manual, testing::ValuesIn(documented_commands()), [](const auto& command) {
  return std::regex_replace(command.param.substr(11), std::regex("\\W+"), "_");
});

}  // namespace
}  // namespace lockstep
