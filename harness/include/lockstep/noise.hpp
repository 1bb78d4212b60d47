#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <lockstep/named.hpp>
#include <vector>

namespace lockstep {

using Tensors = Named<at::Tensor>;

/// Tensors whose first dimension runs over the samples. The harness adds "sample", their indices in the data set.
using Batch = Tensors;

/// Random numbers that follow from the seed, the step, the number of earlier draws and each sample's index. However
/// a batch is split, a sample gets the same noise.
class Noise {
 public:
  /// `stream` is an int64 scalar, and `samples` holds int64 indices on the device to draw on.
  Noise(at::Tensor stream, at::Tensor samples, at::ScalarType dtype);

  /// In [0, 1), with `shape` for each sample.
  at::Tensor uniform(at::IntArrayRef shape = {});
  at::Tensor normal(at::IntArrayRef shape = {});
  /// In [0, bound), as int64.
  at::Tensor integers(std::int64_t bound, at::IntArrayRef shape = {});
  /// One number in [0, 1) for the whole step, the same on every replica.
  double shared_uniform();

  /// The format of the model's weights, which floating-point inputs must have too.
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }

  /// For each draw so far, one number a sample that identifies it.
  [[nodiscard]] const std::vector<at::Tensor>& draws() const { return draws_; }

 protected:
  [[nodiscard]] const at::Tensor& samples() const { return samples_; }

 private:
  at::Tensor next_key();
  at::Tensor bits(at::IntArrayRef shape);

  at::Tensor stream_;
  at::Tensor samples_;
  at::ScalarType dtype_;
  std::vector<at::Tensor> draws_;
};

/// What a forward pass may ask of the mode that runs it.
class Context : public Noise {
 public:
  Context(Noise noise, bool training) : Noise(std::move(noise)), training_(training) {}

  [[nodiscard]] bool training() const { return training_; }

  /// Dropout with keyed noise. It does nothing in an evaluation.
  at::Tensor dropout(const at::Tensor& x, double probability);

 private:
  bool training_;
};

/// Labelled 3×32×32 images of 10 classes.
struct Images {
  at::Tensor pixels;  ///< uint8
  at::Tensor labels;  ///< int64
};

/// What a scenario makes its batch from.
class Draw : public Noise {
 public:
  /// `images` is the whole data set, or null for synthetic images.
  Draw(Noise noise, const Images* images) : Noise(std::move(noise)), images_(images) {}

  /// This batch's images: from --data, or else synthetic and learnable.
  Images images();

 private:
  const Images* images_;
};

}  // namespace lockstep
