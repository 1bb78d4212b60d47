#include <ATen/ATen.h>

#include <lockstep/noise.hpp>

#include "harness/torch/data/image_files.hpp"

namespace lockstep {
namespace {

/// One coarse colour pattern for each class, the same for every seed.
const at::Tensor& class_patterns() {
  static const at::Tensor patterns = [] {
    constexpr std::int64_t kCells = 4;
    Noise noise({at::zeros({}, at::kLong), at::arange(kClasses, at::kLong), at::kFloat});
    return noise.integers(160, {3, kCells, kCells})
        .repeat_interleave(kImageSide / kCells, 2)
        .repeat_interleave(kImageSide / kCells, 3);
  }();
  return patterns;
}

}  // namespace

Images Draw::images() {
  if (images_ != nullptr) {
    return {.pixels = images_->pixels.index_select(0, samples()), .labels = images_->labels.index_select(0, samples())};
  }
  const at::Tensor labels = integers(kClasses);
  const at::Tensor grain = integers(96, {3, kImageSide, kImageSide});
  return {.pixels = (class_patterns().index_select(0, labels) + grain).to(at::kByte), .labels = labels};
}

}  // namespace lockstep
