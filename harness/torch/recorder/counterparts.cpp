#include "harness/torch/recorder/counterparts.hpp"

#include <ATen/ATen.h>

#include <set>

namespace lockstep {
namespace {

/// So many of the leader's tensors before and after the latest match are looked at, and so many pieces of each.
constexpr std::int64_t kReach = 64;
/// The squared distance of a piece that is given again must be below this share of the best new one's, and of the norm.
constexpr double kFarNearer = 1e-2;

/// An axis may hold several entries for each of the piece's.
std::optional<at::Tensor> part_of(const at::Tensor& tensor, std::int64_t axis, const Counterparts::Piece& piece) {
  if (piece.length == piece.whole) return tensor;
  if (axis >= tensor.dim() || tensor.size(axis) % piece.whole != 0) return std::nullopt;
  const std::int64_t each = tensor.size(axis) / piece.whole;
  return tensor.narrow(axis, piece.start * each, piece.length * each);
}

bool alike_but_along(at::IntArrayRef one, at::IntArrayRef other, std::int64_t axis) {
  if (one.size() != other.size() || axis >= std::ssize(one)) return false;
  return one.slice(0, axis) == other.slice(0, axis) && one.slice(axis + 1) == other.slice(axis + 1);
}

/// The axis along which these make up that shape. A recurrent layer's state has its samples on another than its input.
std::optional<std::int64_t> axis_that_joins(const std::vector<at::Tensor>& parts, at::IntArrayRef shape) {
  for (std::int64_t axis = 0; axis < std::ssize(shape); ++axis) {
    std::int64_t length = 0;
    for (const at::Tensor& part : parts)
      length += alike_but_along(part.sizes(), shape, axis) ? part.size(axis) : shape[axis] + 1;
    if (length == shape[axis]) return axis;
  }
  return std::nullopt;
}

}  // namespace

at::Tensor Counterparts::Match::join(const std::vector<at::Tensor>& led, at::IntArrayRef shape) const {
  std::vector<at::Tensor> parts;
  for (const Piece& piece : pieces) {
    const std::optional<at::Tensor> part = part_of(led[parts.size()], axis, piece);
    if (!part) return {};
    parts.push_back(*part);
  }
  if (parts.size() == 1) return parts.front().sizes() == shape ? parts.front() : at::Tensor();
  const std::optional<std::int64_t> along = axis_that_joins(parts, shape);
  return along ? at::cat(parts, *along) : at::Tensor();
}

void Counterparts::Match::spread(const at::Tensor& own, const std::vector<at::Tensor>& targets) const {
  std::vector<at::Tensor> parts;
  for (const Piece& piece : pieces) parts.push_back(part_of(targets[parts.size()], axis, piece).value());
  if (parts.size() == 1) return (void)parts.front().copy_(own);
  const std::int64_t along = axis_that_joins(parts, own.sizes()).value();
  for (std::int64_t start = 0; const at::Tensor& part : parts)
    part.copy_(own.narrow(along, std::exchange(start, start + part.size(along)), part.size(along)));
}

void Counterparts::add(const at::Tensor& led) { led_.push_back({.values = at::atleast_1d(led)}); }

std::optional<double> Counterparts::find_along(const at::Tensor& own, bool by_value, Match& match) const {
  const std::int64_t axis = match.axis;
  double total = 0;
  for (std::int64_t done = 0; done < own.size(axis); done += match.pieces.back().length) {
    std::array<std::optional<std::pair<double, Piece>>, 2> best;  // of the new pieces, and of the others
    for (std::size_t index = std::max<std::int64_t>(0, static_cast<std::int64_t>(latest_) - kReach);
         index < std::min(led_.size(), latest_ + kReach); ++index) {
      const at::Tensor& values = led_[index].values;
      if (!alike_but_along(values.sizes(), own.sizes(), axis) || values.numel() == 0) continue;
      const std::int64_t whole = values.size(axis);
      const std::int64_t length = std::min(whole, own.size(axis) - done);
      const std::vector<std::pair<std::int64_t, std::int64_t>>& given = led_[index].given;
      std::set<std::int64_t> starts{given.empty() ? 0 : std::min(given.back().second, whole - length), whole - length};
      for (std::int64_t start = 0; start + length <= whole && std::ssize(starts) < kReach; start += length)
        starts.insert(start);
      const at::Tensor ours = own.narrow(axis, done, length).to(at::kDouble);
      const double norm = by_value ? ours.norm().item<double>() + 1e-15 : 0;
      for (const std::int64_t start : starts) {
        const bool again =
            std::ranges::any_of(
                given, [&](const auto& piece) { return piece.first < start + length && start < piece.second; }) ||
            std::ranges::count(match.pieces, index, &Piece::index) > 0;
        const double error = by_value ? (values.narrow(axis, start, length) - ours).norm().item<double>() / norm : 0;
        const double apart = std::isnan(error) ? 1e30 : error * error;
        auto& rival = best.at(again ? 1 : 0);
        if (!rival || apart < rival->first) rival = {apart, {index, start, length, whole}};
      }
    }
    const bool again =
        by_value && best[1] && best[1]->first < kFarNearer * (best[0] ? std::min(1.0, best[0]->first) : 1);
    const auto& chosen = best.at(again ? 1 : 0);
    if (!chosen) return std::nullopt;
    total += chosen->first * static_cast<double>(chosen->second.length) / static_cast<double>(own.size(axis));
    match.pieces.push_back(chosen->second);
  }
  return total;
}

std::optional<Counterparts::Match> Counterparts::find(const at::Tensor& own, bool by_value) {
  const at::Tensor values = at::atleast_1d(own);
  if (values.numel() == 0) return std::nullopt;
  std::optional<std::pair<double, Match>> best;
  // Samples run along the first axis, or along the second after time.
  for (std::int64_t axis = 0; axis < std::min<std::int64_t>(2, std::max<std::int64_t>(1, values.dim() - 1)); ++axis) {
    Match match{.axis = axis};
    const std::optional<double> apart = find_along(values, by_value, match);
    if (apart && (!best || *apart < best->first)) best = {*apart, std::move(match)};
  }
  if (!best) return std::nullopt;
  for (const Piece& piece : best->second.pieces) note_given(piece);
  return best->second;
}

void Counterparts::note_given(const Piece& piece) {
  led_[piece.index].given.emplace_back(piece.start, piece.start + piece.length);
  latest_ = piece.index;
}

}  // namespace lockstep
