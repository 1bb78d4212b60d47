#pragma once

#include <ATen/Context.h>

namespace lockstep::gpu {

/// While it lives, cuBLAS and cuDNN may, or may not, round float32 operands to TF32. It holds for all threads.
class Tf32 {
 public:
  explicit Tf32(bool allowed) { set(allowed, allowed); }
  Tf32(const Tf32&) = delete;
  Tf32& operator=(const Tf32&) = delete;
  ~Tf32() { set(cublas_, cudnn_); }

 private:
  static void set(bool cublas, bool cudnn) {
    at::globalContext().setAllowTF32CuBLAS(cublas);
    at::globalContext().setAllowTF32CuDNN(cudnn);
  }

  bool cublas_ = at::globalContext().allowTF32CuBLAS();
  bool cudnn_ = at::globalContext().allowTF32CuDNN();
};

}  // namespace lockstep::gpu
