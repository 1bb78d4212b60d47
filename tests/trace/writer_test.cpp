#include "harness/core/trace/writer.hpp"

#include <gtest/gtest.h>

#include "tests/records.hpp"
#include "tests/scratch_folder.hpp"

namespace lockstep {
namespace {

TEST(TraceWriter, StoresAnUnchangedTensorOnceAndReadsItEverywhere) {
  const ScratchFolder folder;
  const Values frozen(10'000, 7);
  TraceWriter writer(folder.path(), /*overwrite=*/false);
  for (const double moving : {0, 1, 2, 3}) {
    const Record state{{"param/frozen", array(frozen)}, {"param/moving", array(Values(100, moving))}};
    writer.add({.taken = state, .evaluation = {{"export/frozen", array(frozen)}}});
  }
  std::uintmax_t bytes = 0;
  for (const auto& file : std::filesystem::directory_iterator(folder.path())) bytes += file.file_size();
  EXPECT_LT(bytes, 90'000);

  const TraceStep last = Trace(folder.path()).read(2);
  EXPECT_EQ(values_of(last.taken["param/frozen"]), frozen);
  EXPECT_EQ(values_of(last.evaluation["export/frozen"]), frozen);
  EXPECT_EQ(values_of(last.taken["param/moving"]), Values(100, 3));
}

TEST(TraceWriter, KeepsTheStateOnEnteringAStepOnlyIfItChanged) {
  const ScratchFolder folder;
  const auto state = [](double value) { return Record{{"param/w", array({value})}}; };
  TraceWriter writer(folder.path(), /*overwrite=*/false);
  writer.add({.taken = state(0)});
  writer.add({.entering = state(0), .taken = state(1)});
  writer.add({.entering = state(1.5), .taken = state(2)});
  const Trace trace(folder.path());
  EXPECT_TRUE(trace.read(0).entering.empty());
  EXPECT_EQ(values_of(trace.read(1).entering["param/w"]), Values{1.5});
  EXPECT_EQ(values_of(trace.read(1).taken["param/w"]), Values{2});
}

}  // namespace
}  // namespace lockstep
