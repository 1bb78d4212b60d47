#pragma once

#include <ATen/core/Tensor.h>

#include <cstdint>

namespace lockstep {

/// What a stream of random numbers is for. No two purposes share a stream.
enum class Purpose : std::uint8_t { Weights, Order, Batch, Forward, Evaluation, Jitter };

/// The key of one stream; `index` is a step, an epoch or a member.
std::int64_t stream_key(std::int64_t seed, Purpose purpose, std::int64_t index);

/// SplitMix64's output for each int64 element. As tensor operators it runs on any device and under vmap.
at::Tensor scramble(const at::Tensor& counters);

}  // namespace lockstep
