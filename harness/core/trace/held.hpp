// Tensors that stay in the process of a training, on its device. The rules have their sums made there, by
// python/lockstep/_measure/reductions.py, and decide here.
#pragma once

#include <mutex>
#include <nlohmann/json_fwd.hpp>
#include <string>

#include "harness/core/trace/record.hpp"

namespace lockstep {

struct Held {
  std::string room;  ///< the folder with the socket of the run that holds it
  std::int64_t number = 0;
  mutable std::once_flag once;
  mutable std::shared_ptr<const void> copy;
};

/// Tensors of one size. A null one is left out.
using Operands = std::vector<const Array*>;

bool are_held(const Operands& operands);

/// The numbers of a reduction, which the holder of the first operand makes. Throws std::runtime_error.
std::vector<double> reduce(const char* reduction, const Operands& operands, nlohmann::json arguments);
std::vector<double> reduce(const char* reduction, const Operands& operands);

}  // namespace lockstep
