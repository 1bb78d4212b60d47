#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep {

/// What a trace key holds, in the order in which a step is judged.
enum class Kind : std::uint8_t {
  Input,           ///< input/NAME
  Noise,           ///< noise/NAME: what identifies one random draw, for each sample
  Draw,            ///< draw/NAME: a digest of one dropout mask, for each replica and micro-batch
  Output,          ///< output/NAME
  Loss,            ///< loss
  Gradient,        ///< grad/NAME, after clipping
  GradientNorm,    ///< grad_norm, before clipping, which would otherwise hide a wrong length
  LearningRate,    ///< lr
  Parameter,       ///< param/NAME
  Buffer,          ///< buffer/NAME
  OptimizerState,  ///< optim/NAME/SLOT
  Ema,             ///< ema/NAME
  Evaluation,      ///< eval/NAME: a result of the evaluation pass
  Export,          ///< export/NAME: a tensor of the modules that a user would save
  Replica,         ///< replica/RANK/KEY: another replica's copy of KEY
  Cut,             ///< cut/NAME@PART: a layer's input or output, or their gradient; see cut.hpp
};

/// A trace key in its parts.
struct Key {
  Kind kind;
  std::string name;  ///< of a replica's key, the key that it is a copy of
  std::string part;  ///< the slot, or the rank

  /// Throws std::invalid_argument if the text is no trace key.
  static Key parse(std::string_view text);
  [[nodiscard]] std::string text() const;
};

Kind kind_of(std::string_view key);
/// The same, or nothing if the text is no trace key.
std::optional<Kind> find_kind(std::string_view key);
/// As its keys begin, without the slash.
std::string_view name_of(Kind kind);

/// Each sample's share of a scenario's loss.
inline constexpr const char* kSampleLoss = "output/sample_loss";

/// A follower has these if it needed one of its leader's draws twice, or from another distribution.
inline constexpr const char* kSharedDraw = "draw/shared";
inline constexpr const char* kOtherDraw = "draw/other";

/// Whether tensors of this kind outlive the step.
bool is_state(Kind kind);
/// Whether they follow from the gradients and the state before, by an update.
constexpr bool is_updated(Kind kind) {
  return kind == Kind::Parameter || kind == Kind::OptimizerState || kind == Kind::Ema;
}
inline bool holds_state(std::string_view key) { return is_state(kind_of(key)); }

/// Whether the key names a normalisation layer's running statistics or their counter.
bool is_statistic(std::string_view key);

}  // namespace lockstep
