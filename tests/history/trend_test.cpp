#include "harness/core/history/trend.hpp"

#include <gtest/gtest.h>

#include <random>

#include "harness/core/history/printers.hpp"
#include "tests/paths.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

/// So many runs at each rate.
Series series_of(const std::vector<std::pair<int, double>>& levels) {
  Series series{.name = "a/b", .machine = "m"};
  for (const auto& [count, rate] : levels) {
    for (int i = 0; i < count; ++i)
      series.runs.push_back({.rate = rate, .commit = "c" + std::to_string(series.runs.size())});
  }
  return series;
}

Trend trend_in(const Series& series) { return find_trends({.series = {series}}).front(); }

TEST(Trend, MeetsItsScoresOnSimulatedNights) {
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  const auto noisy = [&](Series series) {
    for (auto& run : series.runs) {
      run.rate *= std::normal_distribution(1.0, 0.02)(random);
      if (random() % 30 == 0) run.rate *= std::uniform_real_distribution(0.4, 0.8)(random);
    }
    return trend_in(series).changes;
  };
  int placed = 0;
  int alarms = 0;
  for (int history = 0; history < 1000; ++history) {
    const int night = 10 + static_cast<int>(random() % 81);
    const auto near = [&](const Change& change) { return std::abs(static_cast<int>(change.run) - night) <= 2; };
    placed += std::ranges::any_of(noisy(series_of({{night, 100}, {100 - night, 95}})), near) ? 1 : 0;
    alarms += noisy(series_of({{100, 100}})).empty() ? 0 : 1;
  }
  EXPECT_GE(placed, 900);
  EXPECT_LE(alarms, 20);
}

TEST(Trend, TakesThreeSlowRunsToAlarm) {
  EXPECT_TRUE(trend_in(series_of({{20, 100}, {2, 10}})).changes.empty());
  EXPECT_NEAR(trend_in(series_of({{20, 100}, {1, 10}})).suspect.value_or(0), 0.1, 1e-9);
  EXPECT_TRUE(trend_in(series_of({{20, 100}, {2, 50}, {1, 100}, {2, 50}, {9, 100}})).changes.empty());
  EXPECT_TRUE(trend_in(series_of({{20, 100}, {3, 90}})).alarms());
  EXPECT_FALSE(trend_in(series_of({{1, 100}})).suspect);
}

TEST(Trend, ASlowdownThatScattersIsPlacedWithinTwoRunsOnEveryNight) {
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  for (int history = 0; history < 100; ++history) {
    Series series = series_of({{30, 100}});
    for (int night = 1; night <= 14; ++night) {
      series.runs.push_back({.rate = std::uniform_real_distribution(30.0, 60.0)(random)});
      if (night < 3) continue;
      ASSERT_NEAR(trend_in(series).changes.at(0).run, 30, 2) << history << " " << night;
    }
  }
  EXPECT_EQ(trend_in(series_of({{20, 100}, {1, 50}, {20, 90}})).changes.at(0).run,
            21);  // a busy night is no part of it
}

TEST(Trend, OnlyARecentSlowdownAlarms) {
  EXPECT_TRUE(trend_in(series_of({{20, 100}, {14, 90}})).alarms());
  const Trend old = trend_in(series_of({{20, 100}, {15, 90}}));
  EXPECT_FALSE(old.alarms());
  EXPECT_NEAR(old.changes.at(0).ratio, 0.9, 1e-9);
  EXPECT_FALSE(trend_in(series_of({{20, 100}, {5, 200}})).alarms());
}

TEST(Trend, AReasonCoversOneSlowdown) {
  Series series = series_of({{20, 100}, {6, 80}, {6, 60}});
  series.runs[21].accepted = "meant";
  const Trend trend = trend_in(series);
  EXPECT_FALSE(trend.changes.at(0).alarms);
  EXPECT_TRUE(trend.changes.at(1).alarms);
}

TEST(Trend, NamesTheCommitsAndTheSoftwareThatChanged) {
  Series series = series_of({{10, 100}, {10, 80}});
  for (auto& run : series.runs) run.libtorch = run.rate == 100 ? "2.13.0" : "2.14.1";
  const Trend trend = trend_in(series);
  EXPECT_EQ(describe(trend, trend.changes.at(0)),
            "20.0% slower since 1970-01-01, in the commits c9..c10. LibTorch went from 2.13.0 to 2.14.1.");
}

/// Of 100 histories under that noise: the share of red nights, and how many are red within eight nights of losing 30%.
std::pair<double, int> scores_under(const std::function<double()>& noise) {
  int red = 0;
  int caught = 0;
  for (int history = 0; history < 100; ++history) {
    Series series;
    for (int night = 0; night < 100; ++night) {
      series.runs.push_back({.rate = noise()});
      if (night % 5 == 4) red += trend_in(series).alarms() ? 1 : 0;
    }
    series.runs.resize(10 + history * 4 / 5);
    bool alarmed = false;
    for (int night = 0; night < 8; ++night) {
      series.runs.push_back({.rate = 0.7 * noise()});
      alarmed = alarmed || trend_in(series).alarms();
    }
    caught += alarmed ? 1 : 0;
  }
  return {red / 2000.0, caught};
}

TEST(Trend, NoiseThatLastsIsNoSlowdown) {
  std::mt19937_64 random(0);  // NOLINT(bugprone-random-generator-seed): the test must repeat
  std::normal_distribution normal;
  double offset = 0;
  const std::vector<std::function<double()>> noises{
      [&] { return 1 + (offset = (0.8 * offset) + (0.6 * 0.03 * normal(random))); },
      [&] { return (random() % 2 == 0 ? 0.85 : 1) * (1 + (0.02 * normal(random))); },
      [&] { return (random() % 4 == 0 ? 0.85 : 1) * (1 + (0.02 * normal(random))); }};
  for (const auto& noise : noises) {
    const auto [red, caught] = scores_under(noise);
    EXPECT_LE(red, 0.02);
    EXPECT_GE(caught, 90);
  }
}

std::vector<Trend> sample(const std::string& name) {
  return find_trends(read_history(std::string(kSourceFolder) + "/tests/history/samples/" + name + ".csv"));
}

TEST(Trend, ACommandThatLooksLikeACaseIsBisectedAsItIs) {
  for (const auto& [ratio, training] : {std::pair{"", " build/train\n"}, {"0.9", "bench build/train --no-history"}}) {
    std::string text = "time,commit,name,machine,samples_per_second,deterministic_ratio\n";
    for (int day = 1; day < 10; ++day)
      text += fmt::format("2026-09-0{0}T02:00:00Z,c{0}abc,build/train,ci,{1},{2}\n", day, (day < 6 ? 1000 : 500) + day,
                          ratio);
    EXPECT_SAYS(as_text(find_trends(parse_history(text, "h.csv")), "h.csv"), training);
  }
}

TEST(Trend, AYoungSeriesThatHalvesAlarms) {
  const Trend trend = sample("young").at(0);
  EXPECT_TRUE(trend.alarms());
  EXPECT_NEAR(trend.changes.at(0).ratio, 0.5, 0.02);
  EXPECT_SAYS(as_text({trend}, "h.csv"), "bisect --speed --good c001abc --bad c002abc");
  EXPECT_TRUE(trend_in(series_of({{2, 50}, {6, 100}})).changes.empty());  // its first nights were busy
}

TEST(Trend, AShortSlowdownIsReportedAsRecovered) {
  const Trend trend = sample("recovered").at(0);
  EXPECT_TRUE(trend.alarms());
  EXPECT_EQ(trend.changes.at(0).recovers, trend.changes.at(0).run + 4);
  EXPECT_SAYS(describe(trend, trend.changes.at(0)), "It recovered on");
}

TEST(Trend, DriftAlarmsAsOneChangeUntilItIsAccepted) {
  Trend trend = sample("drift").at(0);
  ASSERT_EQ(trend.changes.size(), 1);
  EXPECT_TRUE(trend.alarms());
  EXPECT_NEAR(trend.changes[0].ratio, 0.78, 0.03);
  EXPECT_SAYS(describe(trend, trend.changes[0]), "by steady drift");
  trend.series.runs.back().accepted = "the model grows";
  trend.series.runs.insert(trend.series.runs.end(), 5, {.rate = 775});
  trend = trend_in(trend.series);
  EXPECT_FALSE(trend.alarms());
  EXPECT_EQ(trend.changes.at(0).accepted, "the model grows");
}

TEST(Trend, NewAndStoppedSeriesAreListedAndDoNotAlarm) {
  for (const char* name : {"renamed", "stale", "vanished"}) {
    EXPECT_FALSE(std::ranges::any_of(sample(name), &Trend::alarms)) << name;
    EXPECT_EQ(std::ranges::count(sample(name), Age::Stopped, &Trend::age), 1) << name;
  }
  EXPECT_SAYS(as_text(sample("renamed"), "h.csv"), "It may continue a/b on ci, at 49% of that speed.");
  EXPECT_SAYS(as_text(sample("vanished"), "h.csv"), "a/gone on ci\n  Stopped: its last run was on 2026-09-30.");
}

TEST(Trend, OneRowWithAWrongDateSilencesNoAlarm) {
  constexpr double kDay = 86'400;
  Series live = series_of({{20, 100}, {5, 50}});
  for (std::size_t run = 0; run < live.runs.size(); ++run) live.runs[run].time = kDay * static_cast<double>(run);
  for (const double days : {60, 100'000}) {
    const Series other{.name = "c/d", .machine = "m", .runs = {{.time = days * kDay, .rate = 1}}};
    const std::vector<Trend> trends = find_trends({.series = {live, other}});
    EXPECT_TRUE(std::ranges::any_of(trends, &Trend::alarms)) << days;
    EXPECT_SAYS(as_text(trends, "h.csv"), "h.csv --machine m --accept a/b REASON");
  }
}

}  // namespace
}  // namespace lockstep
