#include "harness/core/rules/alignment.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <span>

namespace lockstep {
namespace {

bool has_rows(const Array& array, std::size_t rows) {
  return !array.shape.empty() && std::cmp_equal(array.shape[0], rows);
}

/// For each sample, the bytes of all its inputs. Floats count as float32, so that the two runs' formats may differ.
std::vector<std::string> samples_of(const Record& record) {
  const Record inputs = record.under("input/");
  if (inputs.empty() || inputs.begin()->second.shape.empty() || inputs.begin()->second.size() == 0) return {};
  std::vector<std::string> samples(inputs.begin()->second.shape[0]);
  for (const auto& [name, array] : inputs) {
    if (!has_rows(array, samples.size())) continue;
    const std::size_t each = array.size() / samples.size();
    for (std::size_t i = 0; i < each * samples.size(); ++i) {
      const double value = array.type == Array::Type::Float64 ? static_cast<float>(array.element(i)) : array.element(i);
      samples[i / each].append(reinterpret_cast<const char*>(&value), sizeof value);
    }
  }
  return samples;
}

/// The squared distance between one sample's first outputs on the two sides.
double outputs_apart(const Record& outputs, std::size_t row, const Record& candidate, std::size_t other_row,
                     std::size_t rows) {
  constexpr std::size_t kEnough = 64;
  double squares = 0;
  for (const auto& [name, own] : outputs) {
    const Array* other = candidate.find("output/" + name);
    if (other == nullptr || other->shape != own.shape || !has_rows(own, rows)) continue;
    const std::size_t each = own.size() / rows;
    for (std::size_t i = 0; i < std::min(each, kEnough); ++i)
      squares += std::pow(own.element((row * each) + i) - other->element((other_row * each) + i), 2);
  }
  return squares;
}

/// Where the candidate has each of the reference's samples; nothing unless it has them all.
std::optional<std::vector<std::size_t>> places_of(const Sides& sides) {
  const std::vector<std::string> wanted = samples_of(sides.reference);
  const std::vector<std::string> given = samples_of(sides.candidate);
  if (wanted.empty() || wanted.size() != given.size()) return std::nullopt;
  std::multimap<std::string_view, std::size_t> unclaimed;
  for (std::size_t row = 0; row < given.size(); ++row) unclaimed.emplace(given[row], row);
  std::vector<std::size_t> places;
  const Record outputs = sides.reference.under("output/");
  for (const std::string& sample : wanted) {
    const auto [first, last] = unclaimed.equal_range(sample);
    if (first == last) return std::nullopt;
    // Dropout and batch norm give twins different outputs, which tell them apart.
    const auto distance = [&](const auto& twin) {
      return outputs_apart(outputs, places.size(), sides.candidate, twin.second, wanted.size());
    };
    const auto found = std::ranges::min_element(first, last, {}, distance);
    places.push_back(found->second);
    unclaimed.erase(found);
  }
  return places;
}

Array rows_at(Array array, const std::vector<std::size_t>& places) {
  const std::size_t each = array.bytes() / places.size();
  const std::shared_ptr<char[]> copy(new char[array.bytes()]);
  for (std::size_t row = 0; row < places.size() && each > 0; ++row) {
    std::memcpy(copy.get() + (row * each), static_cast<const char*>(array.values()) + (places[row] * each), each);
  }
  array.data = copy;
  array.held.reset();
  return array;
}

/// How parameters are grouped is an optimizer's own affair.
Array distinct(const Array& rates) {
  const auto values = std::make_shared<std::vector<double>>();
  for (std::size_t i = 0; i < rates.size(); ++i) {
    if (values->empty() || values->back() != rates.element(i)) values->push_back(rates.element(i));
  }
  return {.shape = {std::ssize(*values)}, .data = {values, values->data()}, .widened_from = rates.precision()};
}

/// Whether one side calls its model again on samples for which the other keeps the result.
bool only_repeats(const Sides& sides) {
  const std::vector<std::string> plain = samples_of(sides.reference);
  const std::vector<std::string> fast = samples_of(sides.candidate);
  return plain.size() != fast.size() && std::set(plain.begin(), plain.end()) == std::set(fast.begin(), fast.end());
}

/// Two trainings may call their models in other ways: with a further mask, without logits, or with documents packed
/// into one row. The loss and the gradients then say whether that mattered.
void keep_comparable_passes(Sides& sides) {
  const auto in_pass = [](const std::string& key) {
    return kind_of(key) == Kind::Input || kind_of(key) == Kind::Output;
  };
  std::set<std::string> shared;
  bool relaid = false;
  for (const auto& [key, array] : sides.reference) {
    const Array* other = in_pass(key) ? sides.candidate.find(key) : nullptr;
    if (other == nullptr) continue;
    if (other->shape == array.shape) shared.insert(key);
    // Another number of samples is no other layout.
    const bool rows_alone = !array.shape.empty() && !other->shape.empty() &&
                            std::ranges::equal(std::span(array.shape).subspan(1), std::span(other->shape).subspan(1));
    if (rows_alone && kind_of(key) == Kind::Input) shared.insert(key);
    relaid = relaid || (kind_of(key) == Kind::Input && !shared.contains(key));
  }
  relaid = relaid || only_repeats(sides);
  for (Record* side : {&sides.reference, &sides.candidate})
    *side = only(*side, [&](const std::string& key) { return !in_pass(key) || (!relaid && shared.contains(key)); });
}

/// Another class of optimizer may keep its state under other names, or elsewhere. The updates say whether it is right.
void keep_shared_slots(Sides& sides) {
  const auto shared = [&](const std::string& key) {
    return kind_of(key) != Kind::OptimizerState ||
           (sides.reference.find(key) != nullptr && sides.candidate.find(key) != nullptr);
  };
  sides = {.reference = only(sides.reference, shared), .candidate = only(sides.candidate, shared)};
}

}  // namespace

bool averages_a_buffer(const std::string& key, const Record& record) {
  return kind_of(key) == Kind::Ema && record.find("buffer/" + Key::parse(key.substr(0, key.find('#'))).name) != nullptr;
}

Sides shared_by(const Sides& stored, const Header& reference, const Header& candidate) {
  const auto kept = [&](const Record& record) {
    Record shared;
    for (auto [key, array] : record) {
      if (kind_of(key) == Kind::Replica || kind_of(key) == Kind::Draw || !reference.looks_for(key) ||
          !candidate.looks_for(key))
        continue;
      if (array.size() == 1 && (key == "loss" || key == "lr" || key.ends_with("/step"))) array.shape.clear();
      shared.set(key, array);
    }
    return shared;
  };
  Sides sides{.reference = kept(stored.reference), .candidate = kept(stored.candidate)};
  if (candidate.declares.contains(declared::kRerun)) keep_comparable_passes(sides);
  // A copy of the weights is no average until one side's has moved like one. An average may be made at any step.
  const bool resting = !has_moving_average(reference) && !has_moving_average(candidate);
  const auto has_average = [](const Record& record) { return !record.under("ema/").empty(); };
  if (resting ||
      (candidate.declares.contains(declared::kRerun) && has_average(sides.reference) != has_average(sides.candidate))) {
    for (Record* side : {&sides.reference, &sides.candidate})
      *side = only(*side, [](const std::string& key) { return kind_of(key) != Kind::Ema; });
  }
  // One form of average has buffers, and another has none.
  for (const auto& [side, other] :
       {std::pair{&sides.reference, &sides.candidate}, {&sides.candidate, &sides.reference}}) {
    if (!candidate.declares.contains(declared::kRerun)) break;
    *side = only(*side, [&](const std::string& key) {
      return other->find(key) != nullptr || !averages_a_buffer(key, stored.candidate);
    });
  }
  // Layers in FP8 keep their scales in buffers of their own, which are judged by what they do to the products.
  if (candidate.declares.contains(declared::kFp8) && !reference.declares.contains(declared::kFp8)) {
    sides.candidate = only(sides.candidate, [&](const std::string& key) {
      return kind_of(key) != Kind::Buffer || sides.reference.find(key) != nullptr;
    });
  }
  if (reference.declares.contains(declared::kOtherOptimizer)) keep_shared_slots(sides);

  // A hook sees the norm only where the loop clips through PyTorch's own function.
  if (reference.version > 1 && candidate.version > 1 && (reference.setup.own_loop || candidate.setup.own_loop) &&
      (sides.reference.find("grad_norm") == nullptr || sides.candidate.find("grad_norm") == nullptr)) {
    for (Record* side : {&sides.reference, &sides.candidate})
      *side = only(*side, [](const std::string& key) { return key != "grad_norm"; });
  }
  // A loop that updates by hand shows no rate.
  const auto shows_none = [](const Record& record) { return record.find("lr") != nullptr && record["lr"].size() == 0; };
  if (shows_none(sides.reference) || shows_none(sides.candidate)) {
    for (Record* side : {&sides.reference, &sides.candidate})
      *side = only(*side, [](const std::string& key) { return key != "lr"; });
  }
  if (sides.reference.find("lr") != nullptr && sides.candidate.find("lr") != nullptr &&
      sides.reference["lr"].shape != sides.candidate["lr"].shape) {
    for (Record* side : {&sides.reference, &sides.candidate}) side->set("lr", distinct((*side)["lr"]));
  }
  return sides;
}

Sides aligned(const Sides& stored, const Header& reference, const Header& candidate) {
  Sides sides = shared_by(stored, reference, candidate);
  if (reference.declares.contains(declared::kAnyRowOrder) || candidate.declares.contains(declared::kAnyRowOrder)) {
    if (const auto places = places_of(sides); places && !std::ranges::is_sorted(*places)) {
      for (const auto& [key, array] : Record(sides.candidate)) {
        if (kind_of(key) <= Kind::Output && has_rows(array, places->size()))
          sides.candidate.set(key, rows_at(array, *places));
      }
    }
  }
  return sides;
}

}  // namespace lockstep
