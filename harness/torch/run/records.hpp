#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/noise.hpp>

#include "harness/core/trace/record.hpp"

namespace lockstep {

/// The tensors as the judge reads them. Contiguous CPU tensors in one of its types are shared, not copied.
Record as_record(const Tensors& tensors);

/// The reverse, on the CPU and without a copy. They must not be written to.
Tensors as_tensors(const Record& record);

/// A lasting copy of some of a record, which reuses its memory from step to step.
class Snapshot {
 public:
  /// Copies the tensors whose keys `wanted` accepts, and drops the rest.
  void take(const Tensors& tensors, bool (*wanted)(const std::string& key));

  [[nodiscard]] const Tensors& tensors() const { return tensors_; }
  [[nodiscard]] const Record& record() const { return record_; }

 private:
  Tensors tensors_;
  Record record_;
};

}  // namespace lockstep
