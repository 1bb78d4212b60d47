#pragma once

#include "harness/core/engine/source.hpp"

namespace lockstep {

/// A lasting copy of a trainer's record, which reuses its memory from step to step.
class Snapshot {
 public:
  /// Drops what it held. A record that lasts by itself is not copied.
  void take(Record record, const Trainer& from);
  [[nodiscard]] const Record& record() const { return record_; }

 private:
  Record record_;
};

}  // namespace lockstep
