// held_sums FILE prints what the rules measure of a file's tensors, once by the core's own loops and once by the
// processes that hold the same tensors. python/tests/test_reductions.py writes the file, and compares the two.

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "harness/core/rules/rounded_updates.hpp"
#include "harness/core/rules/step_statistics.hpp"
#include "harness/core/trace/held.hpp"
#include "harness/core/trace/safetensors.hpp"

namespace lockstep {
namespace {

void print(const std::string& name, const std::vector<double>& numbers) {
  fmt::print("{}:", name);
  for (const double number : numbers) fmt::print(" {}", number);
  fmt::print("\n");
}

double counted(std::size_t count) { return static_cast<double>(count); }

void print(const std::string& name, const Gap& gap) {
  print(name + " sums", std::vector{gap.reference_squares, gap.candidate_squares, gap.difference_squares, gap.along,
                                    gap.origin_squares, gap.rounding_squares});
  print(name + " counts", std::vector{counted(gap.elements), counted(gap.non_finite_in_reference),
                                      counted(gap.non_finite_in_candidate), counted(gap.nan_on_both_sides)});
}

void print(const std::string& name, const LayerError& error) {
  print(name + " sums", std::vector{error.truth_squares, error.own_squares, error.candidate_squares, error.own_along,
                                    error.candidate_along, error.apart_squares});
  print(name + " counts", std::vector{counted(error.elements)});
}

void print_step(const Record& all) {
  const Sides before{.reference = all.under("before/reference/"), .candidate = all.under("before/candidate/")};
  const Sides after{.reference = all.under("after/reference/"), .candidate = all.under("after/candidate/")};
  const StepStatistics found = measure_step(before, after, before.reference["param/w"].precision());
  for (const auto& [key, array] : after.reference) {
    print("step " + key, found.gaps.at(key));
    print("gap " + key, measure(array, after.candidate[key], before.candidate.find(key)));
    print("alone " + key, measure(array, array));
    print("same " + key, std::vector<double>{same_bits(array, after.candidate[key]) ? 1.0 : 0.0});
  }
  const Movement& update = found.updates.at("param/w");
  print("movement whole", update.whole);
  print("movement excess", update.excess);
  print("movement spread", std::vector{update.gradient_gap_squares});
  print("increments", increments("param/w", before, after).value());
}

void print_layer(const Record& all) {
  const std::array<Triple, 1> triple{{{{&all["truth"], 0.5}, {&all["own"], 0.5}, {&all["candidate"], 0.51}}}};
  for (const Slice slice : {Slice(), Slice{1, 3, false}, Slice{2, 3, true}, Slice{0, 2, true}}) {
    const std::string name = fmt::format("layer {} of {} {}", slice.place, slice.of, slice.of_rows);
    print(name, measure_whole(triple, slice));
    for (int row = 0; const LayerError& error : measure_rows(triple, slice))
      print(fmt::format("{} row {}", name, row++), error);
  }
  const Location::Element worst = worst_element(triple);
  print("worst counts", std::vector<double>(worst.index.begin(), worst.index.end()));
  print("worst", std::vector{worst.value, worst.expected});
  for (const Array* before : {&all["before/candidate/param/w"], static_cast<const Array*>(nullptr)}) {
    const Increments sums = measure_increments(before, all["truth"], all["own"], all["candidate"]);
    print("rounded", sums.errors);
    for (const double number : {sums.spacing_squares, sums.scatter, sums.moved ? 1.0 : 0.0})
      print("rounded", std::vector{number});
  }
  print("fetched", std::vector{all["candidate"].element(all["candidate"].size() - 1)});
}

Record as_held(Record all, const nlohmann::json& places) {
  for (const auto& [key, place] : places.items()) {
    Array array = all[key];
    const auto held = std::make_shared<Held>();
    held->room = place.at(0);
    held->number = place.at(1);
    array.held = held;
    array.data.reset();
    all.set(key, array);
  }
  return all;
}

}  // namespace
}  // namespace lockstep

int main(int count, char** words) try {
  if (count != 2) return 2;
  lockstep::Metadata metadata;
  const lockstep::Record all = lockstep::read_safetensors(words[1], [](const std::string&) { return true; }, &metadata);
  for (const lockstep::Record& each : {all, lockstep::as_held(all, nlohmann::json::parse(metadata.at("held")))}) {
    lockstep::print_step(each);
    lockstep::print_layer(each);
  }
} catch (const std::exception& error) {
  std::puts(error.what());
  return 1;
}
