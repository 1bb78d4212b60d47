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
    Open,           ///< it differs, but so far from the last shared cut that flipped decisions could be why
    Unshared,       ///< the candidate lacks this cut, or has it in another shape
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
  double scale = 0;         ///< the norm that its errors are shares of
  double norm = 0;          ///< its own, which is less where it is a sum that cancels
  double terms = 0;         ///< the norm of any further terms that cancel in it
  double apart = INFINITY;  ///< how far the candidate is from the reference in its own format, as a share of `scale`
  double from_shipped = 0;  ///< and from the training that ships, if it is only a twin of that
  double to_typical = 1;    ///< turns its shares into those that a check's `resolution` is told in
  State state = State::Agrees;
  std::vector<std::size_t> spoilt_rows;
  bool in_fp8 = false;           ///< its allowance is that of FP8
  bool only_unscored = false;    ///< it diverges only at tokens that the loss leaves out
  std::optional<double> factor;  ///< if that is all that is wrong with it
  Location::Element worst;
  std::string where;  ///< the columns or rows that its figures are of, if not all

  [[nodiscard]] bool diverges() const { return state == State::Diverges; }
};

/// In the order in which the tensors are computed.
using LayerRows = std::vector<LayerRow>;

/// Keeps the first layer that diverges, and how sharply each tensor was judged.
class LayerJudge {
 public:
  /// It must judge a gradient to pass, or else a tensor of the `other` kind.
  explicit LayerJudge(Precision format, Kind other = Kind::Gradient)
      : tally_{.check = kLayersCheck, .precision = format}, other_(other) {}

  void step(std::int64_t index, LayerRows rows);
  void skip(std::int64_t index);
  /// A divergence that was found by other rules, after the passes of that step.
  void find(std::int64_t index, std::optional<Finding> finding);

  [[nodiscard]] bool done() const { return tally_.finding.has_value(); }
  [[nodiscard]] Judgement judgement() const;
  /// Lists a tensor that differs, though that proves nothing.
  void leave_open(const std::string& key, std::string_view why);
  /// Whether a decision may have flipped in the last step.
  [[nodiscard]] bool saw_flips() const { return saw_flips_; }

 private:
  /// Whether a tensor has differed in a few rows too often for chance.
  bool flips_again(const LayerRow& row);
  void add_sharpness(const LayerRow& row, double error);

  Judgement tally_;
  Kind other_;
  std::map<std::pair<Omission, std::string>, std::string_view> omissions_;
  bool gradients_open_ = false;
  bool saw_flips_ = false;
  std::map<std::pair<std::string, std::size_t>, int> flips_;
  std::map<std::string, std::int64_t> flipped_steps_;
};

}  // namespace lockstep
