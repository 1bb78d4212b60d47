// Runs each line of the ```sh blocks in the manual that begins with ./lockstep. One that is meant to fail ends in
// "# exits N".

#include <regex>
#include <set>

#include "tests/cli/program.hpp"

namespace lockstep {
namespace {

std::set<std::string> documented_commands() {
  std::vector<std::filesystem::path> pages{std::filesystem::path(kSourceFolder) / "README.md"};
  for (const auto& page : std::filesystem::directory_iterator(std::filesystem::path(kSourceFolder) / "docs")) {
    pages.push_back(page);
  }
  std::set<std::string> commands;
  for (const auto& page : pages) {
    std::ifstream text(page);
    bool in_block = false;
    for (std::string line; std::getline(text, line);) {
      if (line.starts_with("```")) in_block = line == "```sh";
      // A bare `check` is the sum of the tests labelled `case`.
      if (in_block && line.starts_with("./lockstep ") && !line.starts_with("./lockstep check  ")) commands.insert(line);
    }
  }
  return commands;
}

class Manual : public testing::TestWithParam<std::string> {};

TEST_P(Manual, CommandExitsAsItSays) {
  std::smatch stated;
  const int expected = std::regex_search(GetParam(), stated, std::regex("# exits (\\d+)")) ? std::stoi(stated[1]) : 0;
  const Outcome outcome = Shell(GetParam()).wait();
  EXPECT_EQ(outcome.status, expected) << outcome.out << outcome.err;
}

INSTANTIATE_TEST_SUITE_P(Docs, Manual, testing::ValuesIn(documented_commands()), [](const auto& command) {
  return std::regex_replace(command.param.substr(11), std::regex("\\W+"), "_");
});

}  // namespace
}  // namespace lockstep
