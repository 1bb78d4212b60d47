#pragma once

#include <cmath>
#include <span>
#include <vector>

#include "harness/core/judge/verdict.hpp"
#include "harness/core/trace/record.hpp"

namespace lockstep {

/// One tensor three times over, in one shape. Each is to be multiplied by its factor.
struct Triple {
  struct Side {
    const Array* values;
    double factor = 1;
  };

  Side truth;  ///< the reference in a wider format
  Side own;    ///< the reference in the candidate's format
  Side candidate;
};

/// Sums over the elements where the truth t is finite. Those of rows and of micro-batches add up.
struct LayerError {
  double truth_squares = 0;      ///< Σ t²
  double own_squares = 0;        ///< Σ (o − t)²
  double candidate_squares = 0;  ///< Σ (c − t)², or infinity
  double own_along = 0;          ///< Σ (o − t) t
  double candidate_along = 0;    ///< Σ (c − t) t
  std::size_t elements = 0;
  double apart_squares = 0;  ///< Σ (c − o)²

  [[nodiscard]] double own_bias() const { return own_along / truth_squares; }
  [[nodiscard]] double candidate_bias() const { return candidate_along / truth_squares; }

  LayerError& operator+=(const LayerError& other);
};

LayerError total_of(std::span<const LayerError> parts);

/// One of so many equal blocks of each row or, for a weight's gradient, of its rows. The default is the whole tensor.
struct Slice {
  std::size_t place = 0;
  std::size_t of = 1;
  bool of_rows = false;
};

LayerError measure_whole(std::span<const Triple> micro_batches, Slice slice = {});
/// A row is one token's or sample's features, one channel of an image, or one element of a vector.
std::vector<LayerError> measure_rows(std::span<const Triple> micro_batches, Slice slice = {});

/// Where the candidate is furthest from the truth. The first index runs on through the micro-batches.
Location::Element worst_element(std::span<const Triple> micro_batches);

}  // namespace lockstep
