#include "harness/core/history/history.hpp"

#include <fmt/format.h>
#include <gtest/gtest.h>
#include <sys/resource.h>

#include <csignal>
#include <random>
#include <thread>

#include "harness/core/history/printers.hpp"
#include "harness/core/history/store.hpp"
#include "tests/paths.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

const std::string kHeader = "time,commit,name,machine,samples_per_second\n";

/// Each run as "time commit rate;", or the refusal.
std::string reading_of(const std::string& text) {
  try {
    std::string runs;
    for (const Series& series : parse_history(text, "h.csv").series) {
      for (const auto& run : series.runs) runs += fmt::format("{} {} {};", iso_time(run.time), run.commit, run.rate);
    }
    return runs;
  } catch (const std::runtime_error& error) {
    return error.what();
  }
}

HistoryRow row_with(const std::string& commit) {
  return {{"time", "2026-12-25T03:00:00Z"},
          {"commit", commit},
          {"name", "n"},
          {"machine", "m"},
          {"samples_per_second", 1234.5}};
}

TEST(History, OfVersionOneOpensWhole) {
  const std::vector<Trend> trends =
      find_trends(read_history(std::string(kSourceFolder) + "/tests/fixtures/history-v1.csv"));
  ASSERT_EQ(trends.size(), 2);
  EXPECT_EQ(trends[1].series.name, "ensemble/vmap --members 64");
  EXPECT_EQ(trends[1].series.machine, "Example CPU, 2 cores, threads 2");
  EXPECT_EQ(trends[1].series.runs.size(), 16);
  EXPECT_EQ(describe(trends[1], trends[1].changes.at(0)),
            "20.0% slower since 2026-12-11, in the commits c10..c11. LibTorch went from 2.13.0 to 2.14.1. Accepted: "
            "=meant, \"for now\"");
}

TEST(History, ReadsTheSameAfterASpreadsheet) {
  const std::string semicolons = "time;commit;name;machine;samples_per_second\r\n";
  for (const std::string& text : {
           kHeader + "2026-12-01T15:00:00Z,a,n,m,1234.5\n2026-12-13T03:00:00Z,b,n,m,999\n",
           kHeader + "2026-12-13T04:00:00.000000001+01:00,b,n,m,9.99E+02\r2026-12-01 15:00,a,n,m,\"1,234.50\"",
           kHeader + "12/1/2026 3:00 PM, a, n, m, 1234.5\n\n,,,,\n12/13/26 3:00:00\u202fAM,b,n,m,999,,\n",
           "\ufeffsep=;\r\nSpeeds;;\r\n" + semicolons +
               "01.12.2026 15:00;a;n;m;1.234,5\r\n;;;;\r\n13.12.2026 03:00;b;n;m;999\r\n",
           fmt::format("{0}01/12/2026 15:00;a;n;m;1\u00a0234,5\r\n{0}13/12/2026 03:00;b;n;m;999\r\n", semicolons),
           std::string("Name\tMachine\tSamples per "
                       "second\tTime\tCommit\nn\tm\t1234.5\t46357.625\ta\nn\tm\t999\t13-Dec-2026 3:00\tb\n"),
       }) {
    EXPECT_EQ(reading_of(text), "2026-12-01T15:00:00Z a 1234.5;2026-12-13T03:00:00Z b 999;") << text;
  }
}

TEST(History, WhatCannotBeReadForCertainIsRefusedWithItsLine) {
  for (const auto& [rows, cause] : std::vector<std::pair<std::string, std::string>>{
           {"01/02/2026,a,n,m,1\n", "time '01/02/2026' on line 2 can be read in two ways"},
           {"13/02/2026,a,n,m,1\n02/14/2026,a,n,m,1\n", "line 3: time is spelt in two ways"},
           {"2026-02-30,a,n,m,1\n", "line 2: time is '2026-02-30'"},
           {"2026-01-02T03:00:7500Z,a,n,m,1\n", "line 2: time is '2026-01-02T03:00:7500Z'"},
           {"2026-01-02T0222222222222222,a,n,m,1\n", "line 2: time is '2026-01-02T0222222222222222'"},
           {"2026-01-02,a,n,m,\"1,234\"\n", "'1,234' on line 2 can be read in two ways"},
           {"2026-01-02,a,n,m,1234,5\n", "line 2: it has 6 cells, and the header 5"},
           {"2026-01-02,a,n,m,0\n", "samples_per_second is '0'"},
           {"2026-01-02,a,n,m,nan\n", "samples_per_second is 'nan'"},
           {"2026-01-02,a,n\n", "samples_per_second is ''"},
           {"2026-01-02,a,n,,1\n", "machine is empty"},
           {"2026-01-02,1.23E+45,n,m,1\n", "has made the number 1.23E+45 of a commit"},
           {"2026-01-02,a,n,caf\xe9,1\n", "machine is not in UTF-8"},
           {"2026-01-02,\"a,n,m,1\n", "line 2: a quote is never closed"},
           {std::string(20'000, ','), "it has over 16384 columns"}}) {
    EXPECT_SAYS(reading_of(kHeader + rows), cause);
  }
  EXPECT_SAYS(reading_of("time,commit,name\n"), "h.csv: its header has no column machine, samples_per_second");
  EXPECT_SAYS(reading_of(std::string("\xff\xfet\0i\0", 6)), "UTF-16");
  EXPECT_SAYS(reading_of("history_version," + kHeader + "2,2026-01-02,a,n,m,1\n"), "it has version 2");
}

TEST(History, AnyTextComesBackAndNoneIsAFormula) {
  std::mt19937 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  const std::string_view alphabet = "=+-@'\",;\t\r\n a";
  for (int trial = 0; trial < 5000; ++trial) {
    std::string text;
    while (random() % 6 != 0) text += alphabet[random() % alphabet.size()];
    const std::string row = csv_row({guarded(text), "x"}, ',');
    Cells cells;
    CsvReader(row, ',').next(cells);
    ASSERT_EQ(unguarded(cells.at(0)), text);
    for (std::size_t place = 0; (place = row.find_first_of("=+-@", place)) != std::string::npos; ++place) {
      const std::size_t before = place == 0 ? std::string::npos : row.find_last_not_of(" \"", place - 1);
      ASSERT_TRUE(before != std::string::npos &&
                  std::string_view(",;\t\r\n").find(row[before]) == std::string_view::npos)
          << row;
    }
  }
}

TEST(History, AnAppendKeepsTheSpellingAndTheUsersColumns) {
  const ScratchFolder folder;
  folder.write("h.csv", "Speeds\nnote;name;machine;time;commit;samples_per_second\nmine;n;m;13.12.2026;a;999,5");
  HistoryRow row = row_with("=b");
  row.set("libtorch", "2.14.1");
  append_to_history(folder.path() / "h.csv", {row});
  EXPECT_EQ(folder.read("h.csv"),
            "Speeds\nnote;name;machine;time;commit;samples_per_second;libtorch\nmine;n;m;13.12.2026;a;\"999,5\";\n"
            ";n;m;2026-12-25T03:00:00Z;'=b;\"1234,50\";2.14.1\n");
}

TEST(History, WritersAtOnceLoseNoRow) {
  const ScratchFolder folder;
  std::vector<std::jthread> writers;
  for (int writer = 0; writer < 4; ++writer) {
    writers.emplace_back([&] {
      for (int row = 0; row < 10; ++row) append_to_history(folder.path() / "new/h.csv", {row_with("a")});
    });
  }
  writers.clear();
  EXPECT_EQ(read_history(folder.path() / "new/h.csv").series.at(0).runs.size(), 40);
}

TEST(History, AKillOrAFullDiskInTheMiddleOfAWriteLeavesItAsItWas) {
  const ScratchFolder folder;
  const std::filesystem::path file = folder.path() / "h.csv";
  append_to_history(file, std::vector(100, row_with("a")));
  const std::string before = folder.read("h.csv");
  // Past this size a write kills the process, or fails if the signal is ignored.
  const auto append_under_a_limit = [&](sighandler_t action) {
    const rlimit size{.rlim_cur = before.size() + 10, .rlim_max = before.size() + 10};
    const rlimit no_core{};
    setrlimit(RLIMIT_FSIZE, &size);
    setrlimit(RLIMIT_CORE, &no_core);
    std::signal(SIGXFSZ, action);
    try {
      append_to_history(file, {row_with("b")});
    } catch (const std::system_error&) {
      std::_Exit(2);
    }
  };
  EXPECT_EXIT(append_under_a_limit(SIG_IGN), testing::ExitedWithCode(2), "");
  EXPECT_EXIT(append_under_a_limit(SIG_DFL), testing::KilledBySignal(SIGXFSZ), "");
  EXPECT_EQ(folder.read("h.csv"), before);
  append_to_history(file, {row_with("c")});
  EXPECT_EQ(read_history(file).series.at(0).runs.size(), 101);
}

}  // namespace
}  // namespace lockstep
