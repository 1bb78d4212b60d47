#include "harness/core/diff/vigil.hpp"

#include <fmt/format.h>

namespace lockstep {
namespace {

constexpr std::chrono::milliseconds kBetweenLooks(250);
constexpr std::chrono::seconds kBetweenAnnouncements(30);

std::string as_duration(double seconds) {
  return seconds < 120 ? fmt::format("{:.0f} s", seconds) : fmt::format("{:.0f} min", seconds / 60);
}

}  // namespace

bool Vigil::look() {
  const Clock::time_point now = Clock::now();
  if (stalled_ || now - looked_ < kBetweenLooks) return stalled_;
  looked_ = now;
  if (options_.until > 0) tell_progress(now);
  if (!options_.timeout) return false;
  std::error_code not_yet;
  if (const std::uintmax_t beats = std::filesystem::file_size(options_.beat, not_yet); !not_yet && beats != beats_) {
    beats_ = beats;
    beaten_ = now;
  }
  return stalled_ = now - beaten_ > std::chrono::seconds(*options_.timeout);
}

void Vigil::tell_progress(Clock::time_point now) {
  std::ifstream pulses(options_.pulses);
  pulses.seekg(read_);
  for (std::string line; std::getline(pulses, line) && !pulses.eof(); ++steps_) read_ += std::ssize(line) + 1;
  if (steps_ > 0 && !first_seen_) first_seen_ = {now, steps_};
  if (!first_seen_ || steps_ == first_seen_->second) return;
  const double each = std::chrono::duration<double>(now - first_seen_->first).count() /
                      static_cast<double>(steps_ - first_seen_->second);
  const std::string words = fmt::format("step {} of {}, {} left in {}", steps_, options_.until,
                                        as_duration(each * static_cast<double>(options_.until - steps_)), options_.run);
  const bool is_due = now - announced_ > kBetweenAnnouncements;
  (is_due ? options_.announce : options_.progress)(words);
  if (is_due) announced_ = now;
}

}  // namespace lockstep
