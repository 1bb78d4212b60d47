#include <gtest/gtest.h>

#include <lockstep/main.hpp>

#include "harness/distributed/rank_process.hpp"

// A distributed case starts its ranks from this same program.
int main(int argc, char** argv) {
  if (argc > 1 && std::string_view(argv[1]) == lockstep::kRankArgument) return lockstep::main(argc, argv);
  testing::InitGoogleTest(&argc, argv);
  return RUN_ALL_TESTS();
}
