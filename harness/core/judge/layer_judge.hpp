#pragma once

#include <map>
#include <set>
#include <unordered_map>

#include "harness/core/judge/judge.hpp"

namespace lockstep {

/// How one tensor of a step with cuts stands to the truth.
struct LayerRow {
  enum class State : std::uint8_t {
    Agrees,
    Unjudged,       ///< too far from the last shared cut, in a model with decisions
    ReachesNoLoss,  ///< it differs only in rows that have no gradient
    OtherQuantity,  ///< the two sides hold different things under this key
    Flipped,        ///< it differs only in a few rows, as a flipped decision leaves them
    Diverges,
  };

  Location::Depth depth;
  Kind kind = Kind::Cut;
  std::string layer;
  bool backward = false;
  std::size_t elements = 0;
  double to_typical = 1;  ///< turns its shares into those that a check's `resolution` is told in
  State state = State::Agrees;
  std::vector<std::size_t> spoilt_rows;
  bool only_unscored = false;    ///< it diverges only at tokens that the loss leaves out
  std::optional<double> factor;  ///< if that is all that is wrong with it
  Location::Element worst;

  [[nodiscard]] bool diverges() const { return state == State::Diverges; }
};

/// In the order in which the tensors are computed.
using LayerRows = std::vector<LayerRow>;

/// Keeps the first layer that diverges, and how sharply each tensor was judged.
class LayerJudge {
 public:
  explicit LayerJudge(Precision format) : tally_{.check = kLayersCheck, .precision = format} {}

  void step(std::int64_t index, LayerRows rows);
  void skip(std::int64_t index);
  /// A divergence that was found by other rules, after the passes of that step.
  void find(std::int64_t index, std::optional<Finding> finding);

  [[nodiscard]] bool done() const { return tally_.finding.has_value(); }
  [[nodiscard]] Judgement judgement() const;
  /// On the differences that are no divergence.
  [[nodiscard]] std::vector<std::string> notes() const;

 private:
  /// Whether a tensor has differed in a few rows too often for chance.
  bool flips_again(const LayerRow& row);

  Judgement tally_;
  std::unordered_map<std::string, double> resolutions_;  ///< the coarsest of any step
  std::set<std::string> unjudged_;
  bool gradients_unjudged_ = false;
  std::map<std::pair<std::string, std::size_t>, int> flips_;
  std::map<LayerRow::State, std::set<std::string>> remarks_;  ///< layers
};

}  // namespace lockstep
