#pragma once

#include "harness/core/trace/trace.hpp"

namespace lockstep {

/// The mistakes that one run shows by itself. Where the other side agrees with it, both have them.
class Warnings {
 public:
  /// Reads the steps that it has not read yet. A run that stays alive holds only its latest.
  void read_up_to(std::int64_t last, const Trace& run);
  [[nodiscard]] std::vector<std::string> of(const Header& header) const;

 private:
  std::int64_t next_ = 0;
  Record last_;
  std::vector<std::string> parameters_;
  std::set<std::string> had_gradient_;
  std::set<std::string> moved_;
};

}  // namespace lockstep
