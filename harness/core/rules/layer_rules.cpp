#include "harness/core/rules/layer_rules.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <unordered_map>

#include "harness/core/judge/margins.hpp"
#include "harness/core/system/shell.hpp"
#include "harness/core/trace/cut.hpp"

namespace lockstep {
namespace {

namespace margins = tolerance::layers;
using State = LayerRow::State;

/// Small tensors of one kind, pass and size.
struct Peers {
  LayerError sums;
  double tensors = 0;
};

/// What is known of a tensor's rounding, besides its own sums.
struct Context {
  Precision format;
  const Peers* peers = nullptr;
  double typical = 0;  ///< for a parameter's gradient, the norm that it would have with the whole gradient's elements
  double partial = 0;  ///< and that of its partial sums
  std::optional<double> terms;
  double bias = margins::kBias;
  std::optional<double> fp8_columns;  ///< if the reference has rounded to FP8

  [[nodiscard]] double margin(double elements) const {
    return fp8_columns ? margins::margin_of_fp8(*fp8_columns) : margins::margin(format, elements);
  }
  [[nodiscard]] double most_bias(const LayerError& sums) const {
    return fp8_columns ? margins::bias_of_fp8(std::sqrt(sums.own_squares / sums.truth_squares), *fp8_columns)
                       : bias * margins::unit(format);
  }
};

/// Distances, and the norm that they are told as shares of.
struct Bound {
  double allowed;
  double scale;
};

Bound bound_of(const LayerError& sums, const Context& context) {
  double own = std::sqrt(sums.own_squares);
  double scale = std::max(std::sqrt(sums.truth_squares), context.partial);
  auto elements = static_cast<double>(sums.elements);
  if (context.terms) {
    scale = std::max(scale, margins::kTerms * *context.terms);
    elements = margins::kFewElements;
  } else if (const Peers* peers = context.peers) {
    own = std::max(own, std::sqrt(peers->sums.own_squares / peers->tensors));
    scale = std::max(scale, std::sqrt(peers->sums.truth_squares / peers->tensors));
    elements = static_cast<double>(peers->sums.elements);
  }
  // A bias before batch norm has a true gradient of zero, so all that is left of it is rounding.
  if (own > tolerance::kCoarse * scale) scale = std::max(scale, context.typical);
  return {.allowed = std::max(context.margin(elements) * own, margins::kFloor * margins::unit(context.format) * scale),
          .scale = scale};
}

/// Whether the candidate leans further along the truth than the reference does, by more than a constant can.
bool may_lean(const LayerError& sums, const Context& context) {
  const double cancelled =
      std::max(1.0, std::max(context.partial, context.terms.value_or(0)) / std::sqrt(sums.truth_squares));
  const double bias = sums.candidate_bias();
  // Nearer to the truth than the reference is no defect.
  return sums.elements >= tolerance::drift::kFewestToFit && std::abs(bias) > std::abs(sums.own_bias()) / 2 &&
         std::abs(bias - sums.own_bias()) > context.most_bias(sums) * cancelled;
}

/// Rounding has no direction, so a bias shows far below the noise. The elements of a row share their factors, so
/// only whole rows count as independent, and large ones for more.
bool leans(std::span<const LayerError> rows, const Context& context) {
  const Precision format = context.format;
  const LayerError sums = total_of(rows);
  if (!may_lean(sums, context)) return false;
  const double shift = sums.candidate_bias() - sums.own_bias();
  double weights = 0;
  double own_scatter = 0;
  double shift_scatter = 0;
  for (const LayerError& row : rows) {
    weights += std::pow(row.truth_squares, 2);
    own_scatter += std::pow(row.own_along - (sums.own_bias() * row.truth_squares), 2);
    shift_scatter += std::pow(row.candidate_along - row.own_along - (shift * row.truth_squares), 2);
  }
  const double count = std::pow(sums.truth_squares, 2) / weights;
  if (count < tolerance::drift::kFewestToFit) return false;
  // The scatter between the two sides is the best estimate, but a defect must not raise it past what is allowed.
  const double as_seen = margins::standard_errors(count) * std::sqrt(shift_scatter) / sums.truth_squares;
  const double at_most = margins::standard_errors(count) * context.margin(static_cast<double>(sums.elements)) *
                         std::sqrt(own_scatter) / sums.truth_squares;
  const double of_factors = margins::kStandardErrors * margins::kRowFactor * margins::unit(format) / std::sqrt(count);
  return std::abs(shift) > std::min(as_seen, std::max(at_most, of_factors));
}

bool exceeds(const LayerError& sums, const Context& context) {
  return std::sqrt(sums.candidate_squares) > bound_of(sums, context).allowed;
}

bool agree(std::span<const LayerError> rows, const Context& context) {
  return !exceeds(total_of(rows), context) && !leans(rows, context);
}

/// The rows of a value whose gradient is not all zeros, on either side. Padded positions are not among them.
std::vector<LayerError> reaching_the_loss(std::vector<LayerError> rows, const LayerTensor* gradient) {
  if (gradient == nullptr) return rows;
  const std::vector<LayerError> slopes = measure_rows(gradient->micro_batches);
  if (slopes.size() != rows.size()) return rows;
  for (std::size_t row = 0; row < rows.size(); ++row) {
    if (slopes[row].truth_squares == 0 && slopes[row].candidate_squares == 0) rows[row] = {};
  }
  return rows;
}

/// The rows that hold most of the error, if the others agree without the few that flipped decisions can spoil.
std::vector<std::size_t> spoilt_rows(std::vector<LayerError> rows, const LayerTensor& tensor, const Context& context) {
  std::size_t samples = 0;
  for (const Triple& part : tensor.micro_batches)
    samples += part.truth.values->shape.empty() ? 1 : part.truth.values->shape[0];
  const std::size_t spared = std::max(
      rows.size() / samples, static_cast<std::size_t>(margins::kFlippedRows * static_cast<double>(rows.size())));
  const double whole = total_of(rows).candidate_squares;
  if (2 * spared > rows.size() || !std::isfinite(whole)) return {};
  std::vector<std::size_t> worst(rows.size());
  std::iota(worst.begin(), worst.end(), 0);
  std::ranges::sort(worst, std::greater(), [&](std::size_t row) { return rows[row].candidate_squares; });
  std::ranges::sort(rows, std::greater(), &LayerError::candidate_squares);
  const auto others = std::span(rows).subspan(spared);
  const auto relative = [](const LayerError& sums) { return std::sqrt(sums.candidate_squares / sums.truth_squares); };
  const bool confined = !(relative(total_of(others)) > margins::kLeftByFlips * relative(total_of(rows)));
  if (!confined || !agree(others, context)) return {};
  const double allowed = bound_of(total_of(rows), context).allowed;
  std::size_t count = 0;
  for (double rest = whole; count < spared && (count == 0 || rest > allowed * allowed); ++count)
    rest -= rows[count].candidate_squares;
  worst.resize(count);
  return worst;
}

/// The rows in which neither side errs most.
LayerError usual_rows(std::vector<LayerError> rows) {
  const auto worst = static_cast<std::ptrdiff_t>(std::ceil(margins::kWorstRows * static_cast<double>(rows.size())));
  if (3 * worst > std::ssize(rows)) return {};
  for (const auto side : {&LayerError::own_squares, &LayerError::candidate_squares}) {
    std::ranges::sort(rows, std::greater(), side);
    rows.erase(rows.begin(), rows.begin() + worst);
  }
  return total_of(rows);
}

/// The blocks in which a tensor is judged besides: of a layer's columns, or of the rows of a weight's gradient.
std::vector<Slice> slices_of(const LayerTensor& tensor, std::size_t elements) {
  const std::vector<std::int64_t>& shape = tensor.micro_batches.front().truth.values->shape;
  const bool of_rows = tensor.kind == Kind::Gradient;
  if (shape.size() < 2 || shape.size() > (of_rows ? 2 : 3)) return {};
  const auto length = static_cast<std::size_t>(of_rows ? shape.front() : shape.back());
  std::size_t count = margins::kBlocks;
  while (count > 1 && (elements < count * margins::kFewestInBlock || length < 2 * count)) count /= 2;
  std::vector<Slice> slices;
  for (std::size_t place = 0; count > 1 && place < count; ++place) slices.push_back({place, count, of_rows});
  return slices;
}

std::string words_for(Slice slice, const LayerTensor& tensor) {
  const std::vector<std::int64_t>& shape = tensor.micro_batches.front().truth.values->shape;
  const auto length = static_cast<std::size_t>(slice.of_rows ? shape.front() : shape.back());
  return fmt::format(" in the {} {} to {}", slice.of_rows ? "rows" : "columns", length * slice.place / slice.of,
                     (length * (slice.place + 1) / slice.of) - 1);
}

class LayerComparison {
 public:
  LayerComparison(const LayerStep& step, Precision format, bool fp8)
      : format_(format), fp8_(fp8), tensors_(layer_tensors(step)), decisions_(decisions_in(step.truth)) {
    for (const LayerTensor& tensor : tensors_) {
      const LayerError& sums = sums_.emplace_back(measure_whole(tensor.micro_batches));
      if (tensor.kind == Kind::Gradient) gradient_ += sums;
      if (sums.elements >= margins::kFewElements || sums.truth_squares == 0) continue;
      Peers& peers = peers_[{tensor.kind, tensor.backward, sums.elements}];
      peers.sums += sums;
      ++peers.tensors;
    }
  }

  LayerRows rows(const std::vector<UserTolerance>& tolerances) {
    LayerRows rows;
    for (std::size_t place = 0; place < tensors_.size(); ++place) {
      double tolerated = 0;
      for (const UserTolerance& given : tolerances) {
        if (matches(given.keys, tensors_[place].key)) tolerated = std::max(tolerated, given.gap);
      }
      const LayerTensor& tensor = tensors_[place];
      if (tensor.micro_batches.empty()) {
        rows.push_back({.depth = {.key = tensor.key},
                        .kind = tensor.kind,
                        .layer = tensor.layer,
                        .backward = tensor.backward,
                        .state = tensor.kind == Kind::Cut ? State::Unshared : State::Open});
      } else if (sums_[place].truth_squares + sums_[place].candidate_squares > 0) {
        rows.push_back(worst_row_of(tensor, sums_[place], tolerated));
      }
    }
    return rows;
  }

 private:
  [[nodiscard]] Context context_of(const LayerTensor& tensor, const LayerError& sums) const {
    const auto peers = peers_.find({tensor.kind, tensor.backward, sums.elements});
    const double share = static_cast<double>(sums.elements) / static_cast<double>(gradient_.elements);
    return {.format = format_,
            .peers = peers != peers_.end() ? &peers->second : nullptr,
            .typical = tensor.kind == Kind::Gradient ? std::sqrt(gradient_.truth_squares * share) : 0,
            .partial = tensor.partial,
            .terms = tensor.terms,
            .fp8_columns = fp8_columns(tensor, 1)};
  }

  [[nodiscard]] std::optional<double> fp8_columns(const LayerTensor& tensor, std::size_t blocks) const {
    const std::vector<std::int64_t>& shape = tensor.micro_batches.front().truth.values->shape;
    const std::int64_t length = shape.empty() ? 1 : tensor.kind == Kind::Gradient ? shape.front() : shape.back();
    return fp8_ ? std::optional(static_cast<double>(length) / static_cast<double>(blocks)) : std::nullopt;
  }

  const LayerTensor* gradient_of(const LayerTensor& value) {
    if (by_key_.empty()) {
      for (const LayerTensor& tensor : tensors_) by_key_[tensor.key] = &tensor;
    }
    const auto found = by_key_.find(value.key + std::string(cut::kGradient));
    return found != by_key_.end() ? found->second : nullptr;
  }

  /// Without the rows of tokens that the loss itself leaves out.
  [[nodiscard]] std::vector<LayerError> scored(std::vector<LayerError> rows) const {
    const auto first = std::ranges::find_if(
        tensors_, [](const LayerTensor& tensor) { return tensor.backward && !tensor.micro_batches.empty(); });
    return reaching_the_loss(std::move(rows), first != tensors_.end() && first->kind == Kind::Cut ? &*first : nullptr);
  }

  /// That of the whole tensor, unless it agrees and one of its blocks diverges.
  LayerRow worst_row_of(const LayerTensor& tensor, const LayerError& sums, double tolerated) {
    const Context context = context_of(tensor, sums);
    LayerRow whole = row_of(tensor, {}, sums, context, tolerated);
    if (whole.state != State::Agrees || whole.depth.error <= tolerated) return whole;
    for (const Slice slice : slices_of(tensor, sums.elements)) {
      const LayerError part = measure_whole(tensor.micro_batches, slice);
      const double share = 1 / std::sqrt(static_cast<double>(slice.of));
      const Context within{.format = format_,
                           .typical = whole.scale * share,
                           .partial = std::max(context.partial, margins::kFaintestBlock * whole.scale) * share,
                           .bias = margins::kBiasOfBlock,
                           .fp8_columns = fp8_columns(tensor, slice.of)};
      LayerRow row = row_of(tensor, slice, part, within, tolerated);
      row.where = words_for(slice, tensor);
      row.factor.reset();
      if (row.diverges()) return row;
    }
    return whole;
  }

  /// Whether the reference's own error is large only for a few rows in which it has flipped a decision, and the
  /// candidate errs in all. The row then gets the figures of the others.
  bool hides_behind_flips(const LayerTensor& tensor, LayerRow& row, const Context& context) {
    const double floor = margins::kFloor * margins::unit(format_);
    if (tensor.kind == Kind::Gradient || fp8_ || row.depth.error <= floor || row.elements < margins::kFewestInBlock)
      return false;
    const LayerError usual = usual_rows(reaching_the_loss(measure_rows(tensor.micro_batches), gradient_of(tensor)));
    Context within = context;
    within.partial = std::max(row.scale, tensor.magnified) *
                     std::sqrt(static_cast<double>(usual.elements) / static_cast<double>(row.elements));
    if (usual.elements == 0 || !exceeds(usual, within)) return false;
    const Bound bound = bound_of(usual, within);
    row.depth.error = std::sqrt(usual.candidate_squares) / bound.scale;
    row.depth.reference_error = std::sqrt(usual.own_squares) / bound.scale;
    row.depth.allowance = bound.allowed / bound.scale;
    row.where = " in the rows where no decision has flipped";
    return true;
  }

  LayerRow row_of(const LayerTensor& tensor, Slice slice, const LayerError& sums, const Context& context,
                  double tolerated) {
    const Bound bound = bound_of(sums, context);
    const double scale = bound.scale > 0 ? bound.scale : std::sqrt(sums.candidate_squares);
    LayerRow row{.depth = {.key = tensor.key,
                           .error = std::sqrt(sums.candidate_squares) / scale,
                           .reference_error = std::sqrt(sums.own_squares) / scale,
                           .allowance = std::max(bound.allowed / scale, tolerated)},
                 .kind = tensor.kind,
                 .layer = tensor.layer,
                 .backward = tensor.backward,
                 .elements = sums.elements,
                 .scale = scale,
                 .norm = std::sqrt(sums.truth_squares),
                 .terms = tensor.magnified,
                 .apart = std::sqrt(sums.apart_squares) / scale,
                 .from_shipped = tensor.from_shipped / scale,
                 .to_typical = scale / std::max(std::sqrt(sums.truth_squares), context.typical),
                 .in_fp8 = tensor.rounded};
    const bool can_jump = tensor.backward ? decisions_.slopes : decisions_.routes;
    if (tensor.far && can_jump) {
      row.depth.allowance = std::max(row.depth.allowance, tolerance::drift::usual_jump(format_, 0));
      if (!(row.depth.error <= row.depth.allowance)) row.state = State::Open;
      return row;
    }
    if (can_jump && slice.of == 1 && row.depth.error > tolerated && !exceeds(sums, context) &&
        hides_behind_flips(tensor, row, context)) {
      row.state = State::Diverges;
      row.worst = worst_element(tensor.micro_batches);
      return row;
    }
    if (row.depth.error <= tolerated || (!exceeds(sums, context) && !may_lean(sums, context))) return row;

    std::vector<LayerError> rows = measure_rows(tensor.micro_batches, slice);
    if (agree(rows, context)) return row;
    rows = reaching_the_loss(std::move(rows), gradient_of(tensor));
    if (agree(rows, context)) {
      row.state = State::ReachesNoLoss;
      return row;
    }
    row.only_unscored = !tensor.backward && agree(scored(rows), context);
    if (can_jump) row.spoilt_rows = spoilt_rows(rows, tensor, context);
    row.state = row.spoilt_rows.empty() ? State::Diverges : State::Flipped;
    row.worst = worst_element(tensor.micro_batches);
    const double residual = sums.candidate_squares - (sums.candidate_bias() * sums.candidate_along);
    if (sums.candidate_bias() > -1 && residual <= std::pow(bound.allowed, 2) && leans(rows, context))
      row.factor = 1 + sums.candidate_bias() - sums.own_bias();
    return row;
  }

  Precision format_;
  bool fp8_;
  std::vector<LayerTensor> tensors_;
  Decisions decisions_;
  std::vector<LayerError> sums_;
  LayerError gradient_;
  std::map<std::tuple<Kind, bool, std::size_t>, Peers> peers_;
  std::unordered_map<std::string, const LayerTensor*> by_key_;
};

}  // namespace

LayerRows compare_layers(const LayerStep& step, Precision format, const std::vector<UserTolerance>& tolerances) {
  return LayerComparison(step, format, false).rows(tolerances);
}

void allow_for_fp8(LayerRows& rows, const LayerStep& step, Precision format,
                   const std::vector<UserTolerance>& tolerances) {
  std::unordered_map<std::string, LayerRow> rounded;
  for (LayerRow& row : LayerComparison(step, format, true).rows(tolerances)) rounded[row.depth.key] = row;
  for (LayerRow& row : rows) {
    const auto other = rounded.find(row.depth.key);
    if (other == rounded.end() || other->second.depth.reference_error <= margins::kFp8Shows * row.depth.reference_error)
      continue;
    row = other->second;
    row.in_fp8 = true;
  }
}

}  // namespace lockstep
