#pragma once

#include "modes/segments.hpp"

namespace lockstep {

/// A model, divided into the stages of a pipeline.
struct Stages {
  std::vector<std::size_t> boundaries;  ///< between each stage and the next, as Segments counts them
  Named<std::vector<int>> holders;      ///< of each parameter and buffer. Several stages hold a tied one

  /// The largest gets as few weights as can be. Nothing, if there is no way to give each of so many a parameter.
  static std::optional<Stages> of(const Model& model, const Segments& segments, std::int64_t count);
};

}  // namespace lockstep
