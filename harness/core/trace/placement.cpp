#include "harness/core/trace/placement.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <stdexcept>

#include "harness/core/trace/key.hpp"

namespace lockstep {
namespace {

[[noreturn]] void refuse_misfit(const std::string& key) {
  throw std::runtime_error(fmt::format("the ranks' parts of {} differ in type or shape, and cannot be joined", key));
}

Array concatenated(const std::string& key, const std::vector<const Array*>& shards, const Placement& placement) {
  Array whole = *shards.front();
  const std::int64_t axis = placement.axis;
  if (axis >= std::ssize(whole.shape)) refuse_misfit(key);
  whole.shape[axis] = 0;
  for (const Array* shard : shards) {
    std::vector<std::int64_t> shape = shard->shape;
    if (shape.size() != whole.shape.size() || shard->type != whole.type) refuse_misfit(key);
    whole.shape[axis] += shape[axis];
    shape[axis] = whole.shape[axis];
    if (shape != whole.shape) refuse_misfit(key);
  }
  char* next = whole.allocate<char>();
  const std::size_t outer = Array{.shape = {whole.shape.begin(), whole.shape.begin() + axis}}.size();
  for (std::size_t index = 0; index < outer; ++index) {
    for (const Array* shard : shards) {
      const std::size_t each = shard->bytes() / outer;
      next = std::copy_n(static_cast<const char*>(shard->data.get()) + (index * each), each, next);
    }
  }
  if (placement.shape && Array{.shape = *placement.shape}.size() == whole.size()) whole.shape = *placement.shape;
  return whole;
}

template <class T>
Array summed(const std::string& key, const std::vector<const Array*>& parts) {
  Array sum = *parts.front();
  T* values = sum.allocate<T>();
  std::fill_n(values, sum.size(), T(0));
  for (const Array* part : parts) {
    if (part->shape != sum.shape || part->type != sum.type) refuse_misfit(key);
    std::transform(values, values + sum.size(), static_cast<const T*>(part->data.get()), values, std::plus<>());
  }
  return sum;
}

Array joined(const std::string& key, const std::vector<const Array*>& parts, const Placement& placement) {
  if (placement.kind == Placement::Kind::Sharded) return concatenated(key, parts, placement);
  if (placement.kind == Placement::Kind::Owned) return *parts.front();
  if (parts.front()->type == Array::Type::Int64) return summed<std::int64_t>(key, parts);
  return parts.front()->type == Array::Type::Float32 ? summed<float>(key, parts) : summed<double>(key, parts);
}

}  // namespace

std::string Placement::text() const {
  if (kind == Kind::Sharded) return fmt::format("sharded:{}", axis);
  return std::array{"replicated", "", "partial", "owned"}.at(static_cast<std::size_t>(kind));
}

Record gather(const std::vector<Record>& ranks, const Placements& placements) {
  Record every_key;
  for (const Record& own : ranks) every_key.merge(own);
  Record whole;
  Record apart;
  for (const auto& [key, any] : every_key) {
    std::vector<const Array*> parts;
    for (const Record& own : ranks) parts.push_back(own.find(key));
    if (const Placement* placement = placements.find(key);
        placement != nullptr && placement->kind != Placement::Kind::Replicated) {
      std::vector<const Array*> held = parts;
      std::erase(held, nullptr);
      whole.set(key, joined(key, held, *placement));
      const bool tied = placement->kind == Placement::Kind::Owned && held.size() > 1 && holds_state(key);
      for (std::size_t rank = 0; tied && rank < parts.size(); ++rank) {
        if (parts[rank] != nullptr && !same_bits(*parts[rank], *held.front()))
          apart.set(fmt::format("replica/{}/{}", rank, key), *parts[rank]);
      }
      continue;
    }
    if (parts.front() != nullptr) whole.set(key, *parts.front());
    for (std::size_t rank = 1; rank < parts.size(); ++rank) {
      const Array* copy = parts[rank];
      if (copy == parts.front() || (copy != nullptr && parts.front() != nullptr && same_bits(*copy, *parts.front())))
        continue;
      apart.set(fmt::format("replica/{}/{}", rank, key), copy != nullptr ? *copy : Array{.shape = {0}});
    }
  }
  whole.merge(apart);
  return whole;
}

}  // namespace lockstep
