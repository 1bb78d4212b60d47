#include "harness/core/judge/layer_diagnosis.hpp"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "harness/core/judge/advice.hpp"
#include "harness/core/system/wording.hpp"
#include "harness/core/trace/cut.hpp"

namespace lockstep {
namespace {

using Place = LayerRows::const_iterator;

constexpr std::size_t kMostDepths = 400;

double excess_of(const LayerRow& row) { return row.diverges() ? row.depth.error / row.depth.allowance : 0; }

/// Of too many, each run of neighbours keeps the one that takes most of its allowance.
std::vector<Location::Depth> depths_of(const LayerRows& rows, const LayerRow& first) {
  const std::size_t each = (rows.size() / kMostDepths) + 1;
  const auto rank = [&](const LayerRow& row) {
    return std::pair{&row == &first, row.depth.error / row.depth.allowance};
  };
  std::vector<Location::Depth> depths;
  for (std::size_t begin = 0; begin < rows.size(); begin += each) {
    const auto neighbours = std::span(rows).subspan(begin, std::min(each, rows.size() - begin));
    depths.push_back(std::ranges::max_element(neighbours, {}, rank)->depth);
  }
  return depths;
}

std::string subject_of(const LayerRow& row) {
  const std::string name = Key::parse(row.depth.key).name;
  if (row.kind == Kind::Output) return fmt::format("the output '{}'", name);
  if (row.kind == Kind::Gradient) return "the gradient of " + name;
  return fmt::format("{}its {}", row.backward ? "the gradient of " : "",
                     cut::role_of(name).starts_with("in") ? "input" : "output");
}

/// The error arose after that one.
auto last_cut_before(const LayerRows& rows, Place first) {
  const auto is_cut = [&](const LayerRow& row) { return row.kind == Kind::Cut && row.backward == first->backward; };
  return std::find_if(std::reverse_iterator(first), rows.rend(), is_cut);
}

/// A norm in plain operators has no other cut than this, at its very end.
bool is_elementwise_product(const LayerRow& row) { return row.depth.key.find("/mul/") != std::string::npos; }

std::string where_to_look(const LayerRows& rows, Place first) {
  const auto before = last_cut_before(rows, first);
  std::string code = fmt::format("the code {} {}", first->backward ? "after" : "up to", first->layer);
  std::string more;
  if (first->kind == Kind::Output) {
    code = "the code after " + first->layer;
  } else if (before != rows.rend() && (before->layer == first->layer || first->kind == Kind::Gradient)) {
    code = first->layer + " itself";
    if (!first->backward)
      more = " Its input agrees, so it has another formula or argument, or a stale copy of its weight.";
  } else if (before != rows.rend()) {
    const LayerRow& earlier = first->backward ? *first : *before;
    const LayerRow& later = first->backward ? *before : *first;
    code = fmt::format("the code between {} and {}", earlier.layer, later.layer);
    if (is_elementwise_product(later)) more = fmt::format(" That includes {} itself.", later.layer);
  }
  std::string advice =
      fmt::format("Look at the {} pass of {}.{}", first->backward ? "backward" : "forward", code, more);
  if (first->backward && before == rows.rend())
    advice +=
        fmt::format(" That includes the loss: its masks, and the count that it is averaged over. {}", kMeanOfMeans);
  return advice;
}

std::string layers_that_agree(const LayerRows& rows, Place first) {
  std::set<std::string> layers;
  for (const LayerRow& row : std::span(rows.begin(), first)) {
    if (row.backward == first->backward && row.layer != first->layer && row.state == LayerRow::State::Agrees)
      layers.insert(row.layer);
  }
  if (layers.empty()) return "";
  return fmt::format(" The {} {} it {}.", layers.size() == 1 ? "layer" : so_many(std::ssize(layers), "layer"),
                     first->backward ? "after" : "before", layers.size() == 1 ? "agrees" : "agree");
}

Cause cause_of(const LayerRow& row) {
  if (!std::isfinite(row.worst.value)) return Cause::NonFinite;
  if (!row.backward) return Cause::ForwardDiffers;
  return row.factor ? Cause::GradientScale : Cause::GradientDiffers;
}

}  // namespace

std::optional<Finding> diagnose_layers(const LayerRows& rows, Precision format) {
  auto first = std::ranges::find_if(rows, &LayerRow::diverges);
  if (first == rows.end()) return std::nullopt;
  // Kernels may leave anything at padded positions. That matters only once a later layer wrongly looks at them.
  const auto is_plainly_wrong = [](const LayerRow& row) {
    return row.diverges() && !row.backward && !row.only_unscored;
  };
  if (const auto later = std::ranges::find_if(rows, is_plainly_wrong); later != rows.end()) first = later;
  const auto is_parameter = [](const LayerRow& row) { return row.kind == Kind::Gradient; };
  const auto is_wrong_parameter = [&](const LayerRow& row) { return is_parameter(row) && row.diverges(); };
  const auto wrong = std::ranges::count_if(rows, is_wrong_parameter);
  const bool only_parameters = wrong == std::ranges::count_if(rows, &LayerRow::diverges);
  // Clipping that the recorder has not seen scales every parameter's gradient for an error further on.
  const auto is_more_than_scaled = [&](const LayerRow& row) {
    return row.diverges() && !(is_parameter(row) && row.factor);
  };
  if (const auto later = std::ranges::find_if(first, rows.end(), is_more_than_scaled); later != rows.end())
    first = later;
  // No error passes from one parameter's gradient to another's, except through clipping, so the worst is to blame.
  if (only_parameters) first = std::ranges::max_element(rows, {}, excess_of);

  const LayerRow& row = *first;
  const std::string pass = fmt::format("in the {} pass", row.backward ? "backward" : "forward");
  Finding finding{.tensor = row.depth.key, .phase = pass, .cause = cause_of(row), .error = row.depth.error};
  if (finding.cause == Cause::GradientScale) finding.factor = row.factor;
  const std::string how = !std::isfinite(row.depth.error) ? "has NaN or infinity"
                          : row.factor ? fmt::format("is {:.6g} times what it should be", *row.factor)
                                       : "is off by " + as_share(row.depth.error);
  finding.evidence = {
      fmt::format("Given the same inputs, {} {}{}.", subject_of(row), how, row.where),
      fmt::format("The reference, run in {} too, is off by {} there.{}", row.in_fp8 ? "FP8" : name_of(format),
                  as_share(row.depth.reference_error), only_parameters ? "" : layers_that_agree(rows, first)),
      fmt::format("Worst element: [{}] is {:.{}g}, and should be {:.{}g}.", fmt::join(row.worst.index, ", "),
                  row.worst.value, format == Precision::Float32 ? 7 : 4, row.worst.expected,
                  format == Precision::Float32 ? 7 : 4)};

  const bool everywhere = only_parameters && wrong > 2 && 2 * wrong > std::ranges::count_if(rows, is_parameter);
  if (everywhere || row.layer.empty()) {
    if (everywhere)
      finding.evidence.push_back(fmt::format("The gradients of {} other parameters differ too.", wrong - 1));
    finding.advice = advice_for(finding.cause);
    return finding;
  }
  finding.phase = fmt::format("{} of {}", pass, row.layer);
  finding.advice = where_to_look(rows, first);
  finding.location = {.layer = row.layer,
                      .backward = row.backward,
                      .first = row.depth,
                      .worst = row.worst,
                      .depths = depths_of(rows, row)};
  if (const auto before = last_cut_before(rows, first);
      before != rows.rend() && row.kind == Kind::Cut && before->layer != row.layer)
    finding.location->neighbour = before->layer;
  return finding;
}

}  // namespace lockstep
