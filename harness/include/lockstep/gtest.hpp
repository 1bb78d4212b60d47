// EXPECT_THAT(lockstep::check("mine/ddp"), lockstep::Passes());
#pragma once

#include <gmock/gmock.h>

#include <lockstep/check.hpp>

namespace lockstep {

// NOLINTBEGIN: GoogleTest's own names and macros
inline void PrintTo(const Outcome& outcome, std::ostream* stream) { *stream << "\n" << outcome.message; }

MATCHER(Passes, negation ? "does not pass" : "passes") { return arg.passed; }

/// `cause` is an id, such as "gradient-scale".
MATCHER_P(Diverges, cause, std::string(negation ? "does not diverge" : "diverges") + " with " + cause) {
  return arg.verdict == "diverged" && arg.cause == cause;
}
// NOLINTEND

namespace detail {

/// A rank is this same suite started again, and must turn to its work before any test runs.
class RankListener final : public testing::EmptyTestEventListener {
  void OnTestProgramStart(const testing::UnitTest& /*suite*/) override { serve_if_rank(); }
};

inline const bool kListensForRank = [] {
  testing::UnitTest::GetInstance()->listeners().Append(new RankListener);
  return true;
}();

}  // namespace detail

}  // namespace lockstep
