#pragma once

#include <ATen/core/Tensor.h>

#include <lockstep/noise.hpp>

#include "harness/core/trace/record.hpp"

namespace lockstep {

/// The tensors as the judge reads them. Contiguous CPU tensors in one of its types are shared, not copied.
Record as_record(const Tensors& tensors);

/// As moved_together.
Tensors on_device(const Tensors& tensors, at::Device device);

/// The reverse, on the CPU and without a copy. They must not be written to.
Tensors as_tensors(const Record& record);

/// The same, for a training's state or gradients. A record has complex tensors as real ones and sparse ones as dense,
/// so those take the form of the parameter or buffer of their name in `own`.
Tensors as_tensors_like(const Record& record, const Tensors& own);

}  // namespace lockstep
