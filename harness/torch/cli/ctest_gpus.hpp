#pragma once

namespace lockstep {

/// Hides every GPU but those that ctest has given to this test. It must run before the first use of CUDA.
void take_gpus_from_ctest();

}  // namespace lockstep
