#pragma once

#include <ATen/core/Tensor.h>

#include <optional>
#include <vector>

namespace lockstep {

/// Finds a follower's tensor among the leader's of one kind. Nothing says which samples a loop's tensors belong to, and
/// either side may split its batch or join two, so they are told by their shapes and by how near their values are.
class Counterparts {
 public:
  /// A part of one of the leader's tensors.
  struct Piece {
    std::size_t index;
    std::int64_t start;
    std::int64_t length;
    std::int64_t whole;  ///< that tensor's length
  };

  /// Pieces that make up the follower's tensor along an axis.
  struct Match {
    std::int64_t axis = 0;
    std::vector<Piece> pieces;

    /// The same parts of other tensors of the leader's, one for each piece, joined. Undefined if that gives no `shape`.
    [[nodiscard]] at::Tensor join(const std::vector<at::Tensor>& led, at::IntArrayRef shape) const;
    /// Writes `own` into those parts. `join` must have given its shape.
    void spread(const at::Tensor& own, const std::vector<at::Tensor>& targets) const;
  };

  void add(const at::Tensor& led);

  /// The nearest pieces or, unless `by_value`, the next ones. A piece is given twice only if it is far nearer than any
  /// new one, as when the leader keeps a result that the follower computes again.
  std::optional<Match> find(const at::Tensor& own, bool by_value);

  /// Counts a piece as given, where the follower has found its counterpart by other means.
  void note_given(const Piece& piece);

 private:
  struct Led {
    at::Tensor values;
    std::vector<std::pair<std::int64_t, std::int64_t>> given;  ///< the starts and ends of its pieces so far
  };

  /// The sum of the squared distances, if there is a match along this axis.
  std::optional<double> find_along(const at::Tensor& own, bool by_value, Match& match) const;

  std::vector<Led> led_;
  std::size_t latest_ = 0;
};

}  // namespace lockstep
