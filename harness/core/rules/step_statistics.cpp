#include "harness/core/rules/step_statistics.hpp"

#include <sched.h>

#include <algorithm>
#include <atomic>
#include <nlohmann/json.hpp>
#include <thread>

#include "harness/core/judge/margins.hpp"
#include "harness/core/judge/vector_units.hpp"
#include "harness/core/trace/held.hpp"
#include "harness/core/trace/key.hpp"

namespace lockstep {
namespace {

/// A block of a parameter, its gradient and its slots stays in the cache until all have been looked at.
constexpr std::size_t kBlock = 2048;
constexpr std::size_t kTask = 256 * kBlock;

struct Pair {
  const std::string* key;
  const Array* reference;
  const Array* candidate;
};

/// Tensors of one shape that are read together. With `before`, the first is a parameter and the rest feed its update.
struct Bundle {
  std::vector<Pair> pairs;
  std::optional<Pair> before;
  Precision storage = Precision::Float64;
};

struct Task {
  const Bundle* bundle;
  Range range;
  std::vector<Gap> gaps;
  Movement update;
};

std::optional<Pair> pair_of(const std::string& key, const Sides& sides) {
  const Array* reference = sides.reference.find(key);
  const Array* candidate = sides.candidate.find(key);
  if (reference == nullptr || candidate == nullptr || reference->shape != candidate->shape) return std::nullopt;
  return Pair{.key = &key, .reference = reference, .candidate = candidate};
}

Gap of_one(double before, double reference, double candidate) {
  const double difference = candidate - reference;
  return {.reference_squares = reference * reference,
          .candidate_squares = candidate * candidate,
          .difference_squares = difference * difference,
          .along = difference * reference,
          .origin_squares = before * before,
          .elements = 1};
}

/// A block of an array as T: in place if it is of that type, and else a copy.
template <class T>
class Block {
 public:
  Block(const Array& array, Range range) {
    if (array.type == (sizeof(T) == 4 ? Array::Type::Float32 : Array::Type::Float64)) {
      values = static_cast<const T*>(array.values()) + range.begin;
      return;
    }
    for (std::size_t i = 0; i < range.count; ++i) copy_.push_back(static_cast<T>(array.element(range.begin + i)));
    values = copy_.data();
  }

  const T* values;

 private:
  std::vector<T> copy_;
};

template <class T>
[[gnu::always_inline]] inline void add_update(const Bundle& bundle, Range range, Movement& update) {
  const std::size_t count = range.count;
  std::array<T, kBlock> share;  // of its increment, by which each element may be off
  std::fill_n(share.begin(), count, static_cast<T>(tolerance::of_increment(bundle.storage)));
  for (std::size_t feed = 1; feed < bundle.pairs.size(); ++feed) {
    const Block<T> reference(*bundle.pairs[feed].reference, range);
    const Block<T> candidate(*bundle.pairs[feed].candidate, range);
    T squares = 0;
#pragma omp simd reduction(+ : squares)
    for (std::size_t i = 0; i < count; ++i) {
      const T r = reference.values[i];
      const T c = candidate.values[i];
      const T size = ((std::abs(r) + std::abs(c)) / 2) + std::numeric_limits<T>::min();
      const T gap = std::abs(c - r) / size;
      share[i] += static_cast<T>(tolerance::drift::kFeedMargin) * gap;
      squares += std::isnan(gap) ? 0 : gap * gap;
    }
    if (bundle.pairs[feed].key->starts_with("grad/")) update.gradient_gap_squares += squares;
  }

  const std::array<Block<T>, 4> blocks{
      Block<T>(*bundle.before->reference, range), Block<T>(*bundle.before->candidate, range),
      Block<T>(*bundle.pairs[0].reference, range), Block<T>(*bundle.pairs[0].candidate, range)};
  const T* r0 = blocks[0].values;
  const T* c0 = blocks[1].values;
  const T* r1 = blocks[2].values;
  const T* c1 = blocks[3].values;
  const auto of_value = static_cast<T>(tolerance::of_value(bundle.storage));
  const auto exceeds = [&](std::size_t i) {
    const T r = r1[i] - r0[i];
    const T c = c1[i] - c0[i];
    return std::abs(c - r) >
           (of_value * std::abs(r0[i])) + std::abs(c0[i] - r0[i]) + (share[i] * (std::abs(r) + std::abs(c)) / 2);
  };
  T rr = 0;
  T cc = 0;
  T dd = 0;
  T dr = 0;
  T oo = 0;
  T exceeding = 0;
#pragma omp simd reduction(+ : rr, cc, dd, dr, oo, exceeding)
  for (std::size_t i = 0; i < count; ++i) {
    const T r = r1[i] - r0[i];
    const T c = c1[i] - c0[i];
    rr += r * r;
    cc += c * c;
    dd += (c - r) * (c - r);
    dr += (c - r) * r;
    oo += r0[i] * r0[i];
    exceeding += exceeds(i) ? 1 : 0;
  }
  const bool finite = std::isfinite(rr + cc + oo);
  if (finite)
    update.whole += {.reference_squares = rr,
                     .candidate_squares = cc,
                     .difference_squares = dd,
                     .along = dr,
                     .origin_squares = oo,
                     .elements = count};
  for (std::size_t i = 0; (exceeding > 0 || !finite) && i < count; ++i) {
    const Gap one = of_one(r0[i], r1[i] - r0[i], c1[i] - c0[i]);
    if (!std::isfinite(one.difference_squares)) continue;
    if (!finite) update.whole += one;
    if (exceeds(i)) update.excess += one;
  }
}

/// Those of the parameter before its update come first.
Operands operands_of(const Bundle& bundle) {
  Operands all;
  if (bundle.before) all = {bundle.before->reference, bundle.before->candidate};
  for (const Pair& pair : bundle.pairs) all.insert(all.end(), {pair.reference, pair.candidate});
  return all;
}

Task measure_held(const Bundle& bundle) {
  Task task{.bundle = &bundle};
  if (!bundle.before) {
    task.gaps = {measure(*bundle.pairs[0].reference, *bundle.pairs[0].candidate)};
    return task;
  }
  const auto gradient =
      std::ranges::find_if(bundle.pairs, [](const Pair& pair) { return pair.key->starts_with("grad/"); });
  const std::vector<double> numbers =
      reduce("movement", operands_of(bundle),
             {{"wide", bundle.storage == Precision::Float64},
              {"of_increment", tolerance::of_increment(bundle.storage)},
              {"of_value", tolerance::of_value(bundle.storage)},
              {"feed_margin", tolerance::drift::kFeedMargin},
              {"gradient", gradient != bundle.pairs.end() ? gradient - bundle.pairs.begin() + 1 : 0}});
  task.update = {.whole = gap_in(numbers),
                 .excess = gap_in(numbers, kNumbersInGap),
                 .gradient_gap_squares = numbers.at(2 * kNumbersInGap)};
  for (std::size_t i = 0; i < bundle.pairs.size(); ++i)
    task.gaps.push_back(gap_in(numbers, ((2 + i) * kNumbersInGap) + 1));
  return task;
}

void run(Task& task) {
  const Bundle& bundle = *task.bundle;
  task.gaps.resize(bundle.pairs.size());
  const std::size_t end = task.range.begin + task.range.count;
  for (std::size_t begin = task.range.begin; begin < end; begin += kBlock) {
    const Range block{.begin = begin, .count = std::min(kBlock, end - begin)};
    for (std::size_t i = 0; i < bundle.pairs.size(); ++i) {
      task.gaps[i] += measure(*bundle.pairs[i].reference, *bundle.pairs[i].candidate, nullptr, block);
    }
    if (!bundle.before) continue;
    if (bundle.storage == Precision::Float64) {
      vectorised([&] { add_update<double>(bundle, block, task.update); });
    } else {
      vectorised([&] { add_update<float>(bundle, block, task.update); });
    }
  }
}

std::vector<Bundle> bundles_of(const Sides& before, const Sides& after, Precision storage) {
  std::vector<Bundle> bundles;
  std::unordered_map<std::string, std::size_t> of_parameter;
  for (const bool parameters : {true, false}) {
    for (const auto& [text, array] : after.reference) {
      const Key key = Key::parse(text);
      const std::optional<Pair> pair = pair_of(text, after);
      if (!pair || (key.kind == Kind::Parameter) != parameters) continue;
      const auto owner = key.kind == Kind::Gradient || key.kind == Kind::OptimizerState ? of_parameter.find(key.name)
                                                                                        : of_parameter.end();
      if (owner != of_parameter.end() && bundles[owner->second].pairs[0].reference->shape == array.shape) {
        bundles[owner->second].pairs.push_back(*pair);
        continue;
      }
      Bundle bundle{.pairs = {*pair}, .storage = std::max({storage, array.precision(), pair->candidate->precision()})};
      if (const auto earlier = pair_of(text, before);
          parameters && earlier && earlier->reference->shape == array.shape) {
        bundle.before = earlier;
        of_parameter[key.name] = bundles.size();
      }
      bundles.push_back(std::move(bundle));
    }
  }
  return bundles;
}

int cores() {
  cpu_set_t allowed;
  return sched_getaffinity(0, sizeof allowed, &allowed) == 0 ? CPU_COUNT(&allowed) : 1;
}

}  // namespace

StepStatistics measure_step(const Sides& before, const Sides& after, Precision storage) {
  const std::vector<Bundle> bundles = bundles_of(before, after, storage);
  std::vector<Task> tasks;
  std::vector<Task> held;
  std::size_t elements = 0;
  for (const Bundle& bundle : bundles) {
    const Operands operands = operands_of(bundle);
    if (are_held(operands)) {
      held.push_back(measure_held(bundle));
      continue;
    }
    for (const Array* array : operands) std::ignore = array->values();  // here, where a failure can be thrown
    const std::size_t size = bundle.pairs[0].reference->size();
    elements += size;
    for (std::size_t begin = 0; begin == 0 || begin < size; begin += kTask) {
      tasks.push_back({.bundle = &bundle, .range = {.begin = begin, .count = std::min(kTask, size - begin)}});
    }
  }

  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    for (std::size_t taken = next++; taken < tasks.size(); taken = next++) run(tasks[taken]);
  };
  {
    std::vector<std::jthread> helpers;
    while (helpers.size() + 1 < std::min<std::size_t>(cores(), elements / kTask)) helpers.emplace_back(work);
    work();
  }

  // In a fixed order, so that the sums do not depend on the number of cores.
  StepStatistics found;
  std::ranges::move(held, std::back_inserter(tasks));
  for (const Task& task : tasks) {
    const Bundle& bundle = *task.bundle;
    for (std::size_t i = 0; i < bundle.pairs.size(); ++i) found.gaps[*bundle.pairs[i].key] += task.gaps[i];
    if (!bundle.before) continue;
    Movement& update = found.updates[*bundle.pairs[0].key];
    update.whole += task.update.whole;
    update.excess += task.update.excess;
    update.gradient_gap_squares += task.update.gradient_gap_squares;
    update.excess.rounding_squares = std::pow(eps(bundle.storage), 2) * update.excess.origin_squares;
    update.whole.rounding_squares = std::pow(eps(bundle.storage), 2) * update.whole.origin_squares;
  }
  return found;
}

std::optional<Gap> increments(const std::string& key, const Sides& before, const Sides& after) {
  const std::optional<Pair> from = pair_of(key, before);
  const std::optional<Pair> to = pair_of(key, after);
  if (!from || !to || from->reference->shape != to->reference->shape) return std::nullopt;
  if (const Operands all{from->reference, from->candidate, to->reference, to->candidate}; are_held(all))
    return gap_in(reduce("increments", all));
  Gap gap;
  for (std::size_t i = 0, size = to->reference->size(); i < size; ++i) {
    const double origin = from->reference->element(i);
    const Gap one =
        of_one(origin, to->reference->element(i) - origin, to->candidate->element(i) - from->candidate->element(i));
    if (std::isfinite(one.difference_squares)) gap += one;
  }
  return gap;
}

}  // namespace lockstep
