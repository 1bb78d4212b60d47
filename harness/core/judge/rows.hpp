// What all rules do with a step's tensors.
#pragma once

#include <functional>
#include <set>
#include <span>

#include "harness/core/judge/comparison.hpp"

namespace lockstep {

using Measure = std::function<Gap(const std::string& key, const Array& reference, const Array& candidate)>;

/// Settles all that needs no allowance. `Differs` is provisional.
Comparison first_look(const std::string& key, const Array* reference, const Array* candidate, const Measure& gap_of);

/// A first look at each key of either side, except those of replicas.
Comparisons pair_up(const Record& reference, const Record& candidate, const Measure& gap_of);

/// Lets a row that differs agree within a relative allowance, unless it holds integers.
void allow(Comparison& row, const Record& reference, double allowance);

/// The rows from kind `first` to kind `last`.
std::span<Comparison> rows_of(Comparisons& rows, Kind first, Kind last);

/// The root mean square of the whole gradient.
double typical_element(std::span<const Comparison> rows);

/// Whether a loss that differs is not why the gradients do. The outputs agree, and it has either a further term that
/// leaves most gradients alone, or a whole factor that the gradients have not, since the loop divides them later.
bool loss_explains_nothing(std::span<const Comparison> rows);

/// For a running mean, the norm of the running deviation. Zero for any other buffer.
double deviation_around(const std::string& key, const Record& state);

/// Zeros and no gradient mean the same. Returns the names of the parameters that have one on each side.
std::set<std::string> equate_zeros_with_none(std::span<Comparison> gradients);

}  // namespace lockstep
