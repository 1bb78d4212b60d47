#include "harness/core/trace/placement.hpp"

#include <gtest/gtest.h>

#include "tests/records.hpp"

namespace lockstep {
namespace {

Array matrix(std::int64_t rows, const Values& values) {
  Array made = array(values);
  made.shape = {rows, std::ssize(values) / rows};
  return made;
}

Array gathered(const Array& first, const Array& second, const Placement& placement) {
  return gather({{{"param/w", first}}, {{"param/w", second}}}, {{"param/w", placement}})["param/w"];
}

TEST(Gather, JoinsUnevenShardsAlongTheirAxis) {
  const Array columns =
      gathered(matrix(2, {1, 2, 4, 5}), matrix(2, {3, 6}), {.kind = Placement::Kind::Sharded, .axis = 1});
  EXPECT_EQ(values_of(columns), (Values{1, 2, 3, 4, 5, 6}));
  EXPECT_EQ(columns.shape, (std::vector<std::int64_t>{2, 3}));
  EXPECT_EQ(gathered(array({1, 2, 3}), array({4}), {.kind = Placement::Kind::Sharded, .shape = {{2, 2}}}).shape,
            (std::vector<std::int64_t>{2, 2}));
  EXPECT_THROW(gathered(matrix(2, {1, 2}), matrix(1, {3}), {.kind = Placement::Kind::Sharded, .axis = 1}),
               std::runtime_error);
}

TEST(Gather, AddsPartialSumsAndTakesWhatOneRankOwns) {
  EXPECT_EQ(values_of(gathered(array({1, 2}), array({10, 20}), {.kind = Placement::Kind::Partial})), (Values{11, 22}));
  const Record owned = gather({{}, {{"optim/w/m", array({5})}}}, {{"optim/w/m", {.kind = Placement::Kind::Owned}}});
  EXPECT_EQ(owned.size(), 1);
  EXPECT_EQ(values_of(owned["optim/w/m"]), Values{5});
}

TEST(Gather, HoldsTheCopiesOfATiedWeightToEachOther) {
  const Placements owned{{"param/w", {.kind = Placement::Kind::Owned}}};
  EXPECT_EQ(gather({{{"param/w", array({1})}}, {}, {{"param/w", array({1})}}}, owned).size(), 1);
  EXPECT_EQ(values_of(gather({{{"param/w", array({1})}}, {}, {{"param/w", array({2})}}}, owned)["replica/2/param/w"]),
            Values{2});
}

TEST(Gather, KeepsOnlyTheReplicasThatDiffer) {
  const Record whole = gather({{{"param/w", array({1})}}, {{"param/w", array({1})}}, {{"param/w", array({2})}}}, {});
  EXPECT_EQ(whole.size(), 2);
  EXPECT_EQ(values_of(whole["replica/2/param/w"]), Values{2});
}

}  // namespace
}  // namespace lockstep
