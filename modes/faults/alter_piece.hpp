#pragma once

#include <functional>

#include "harness/train/loop.hpp"

namespace lockstep {

/// A fault that changes each piece on its way into the forward pass.
inline std::function<void(Loop&)> alter_piece(std::function<void(const Job&, Piece&)> alter) {
  return [alter = std::move(alter)](Loop& loop) {
    loop.forward.wrap([&loop, alter](const auto& forward, Piece piece) {
      alter(loop.job, piece);
      return forward(piece);
    });
  };
}

}  // namespace lockstep
