#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <lockstep/named.hpp>
#include <vector>

namespace lockstep {

using Tensors = Named<at::Tensor>;

/// Tensors whose first dimension runs over the samples. The harness adds "sample", their indices in the data set.
using Batch = Tensors;

class Noise;

namespace detail {

struct Overrides;

struct Source {
  at::Tensor stream;   ///< an int64 scalar
  at::Tensor samples;  ///< int64 indices, on the device to draw on
  at::ScalarType dtype;
};

/// For each draw so far, one number a sample that identifies it.
std::vector<at::Tensor>& draws_of(Noise& noise);

}  // namespace detail

/// Random numbers that follow from the seed, the step, the number of earlier draws and each sample's index. However
/// a batch is split, a sample gets the same noise.
class Noise {
 public:
  explicit Noise(detail::Source source);

  /// In [0, 1), with `shape` for each sample.
  at::Tensor uniform(at::IntArrayRef shape = {});
  at::Tensor normal(at::IntArrayRef shape = {});
  /// In [0, bound), as int64.
  at::Tensor integers(std::int64_t bound, at::IntArrayRef shape = {});
  /// One number in [0, 1) for the whole step, the same on every replica.
  double shared_uniform();

  /// The indices of the samples in the data set, as int64.
  [[nodiscard]] const at::Tensor& samples() const { return samples_; }
  [[nodiscard]] std::int64_t rows() const { return samples_.size(0); }
  /// The format of the model's weights, which floating-point inputs must have too.
  [[nodiscard]] at::ScalarType dtype() const { return dtype_; }

 private:
  friend std::vector<at::Tensor>& detail::draws_of(Noise& noise);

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
  using Region = std::function<at::Tensor(const at::Tensor& x, Context& context)>;

  Context(detail::Source source, bool training, const detail::Overrides* overrides = nullptr, std::size_t turn = 0)
      : Noise(std::move(source)), training_(training), overrides_(overrides), turn_(turn) {}

  [[nodiscard]] bool training() const { return training_; }

  /// Whose step this is, as a place in Recipe::turns.
  [[nodiscard]] std::size_t turn() const { return turn_; }

  /// The rows of `x` from every replica, in the order of the batch, for a loss across samples. Gradients flow back.
  at::Tensor all_gather(const at::Tensor& x);
  /// The place of this pass's first sample among those that `all_gather` gives.
  [[nodiscard]] std::int64_t first_row() const;

  /// Dropout with keyed noise. It does nothing in an evaluation.
  at::Tensor dropout(const at::Tensor& x, double probability);

  /// `work(x, context)`, which a mode may checkpoint. It may then run again after the forward pass has returned, so it
  /// must capture by value. Gradients flow to `x` and to parameters, and to nothing else that it captures.
  at::Tensor region(const at::Tensor& x, const Region& work);

  /// Each position attends to itself and those before it. All are samples × heads × length × features.
  at::Tensor causal_attention(const at::Tensor& query, const at::Tensor& key, const at::Tensor& value);
  /// A dense layer that a mode may split over its replicas. Nothing else may use these two parameters. `bias` may be
  /// undefined.
  at::Tensor linear(const at::Tensor& x, const at::Tensor& weight, const at::Tensor& bias);

 private:
  bool training_;
  const detail::Overrides* overrides_;
  std::size_t turn_;
};

/// Labelled 3×32×32 images of 10 classes.
struct Images {
  at::Tensor pixels;  ///< uint8
  at::Tensor labels;  ///< int64
};

/// What a scenario makes its batch from.
class Draw : public Noise {
 public:
  Draw(detail::Source source, const Images* images) : Noise(std::move(source)), images_(images) {}

  /// This batch's images: from --data, or else synthetic and learnable.
  Images images();

 private:
  const Images* images_;  ///< the whole data set, or null for synthetic images
};

}  // namespace lockstep
