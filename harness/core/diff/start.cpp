#include "harness/core/diff/start.hpp"

#include <fmt/format.h>

#include "harness/core/system/files.hpp"
#include "harness/core/system/wording.hpp"

namespace lockstep {
namespace {

/// With less room than this, a run may not even have been able to say why it failed.
constexpr std::uintmax_t kFullBytes = 65'536;

Turn written(const std::filesystem::path& room, Turn turn) {
  replace_file(room / "turn", {fmt::format("{} {} {}", turn.judged, turn.until, turn.led)});
  return turn;
}

}  // namespace

Start::Start(FileGuard& guard, Options options, Turn first)
    : options_(std::move(options)),
      turn_(written(options_.room, first)),
      vigil_(options_.vigil),
      run_(guard, options_.side->launch, options_.job, options_.begun, options_.side->is_command) {}

void Start::tell(Turn turn) { turn_ = written(options_.room, turn); }

std::int64_t Start::said(const char* name) const {
  std::int64_t step = 0;
  return std::ifstream(options_.room / name) >> step ? step : -1;
}

std::int64_t Start::reached() const { return has_ended() ? Turn::kEnd : said("reached"); }

std::optional<std::int64_t> Start::go(Turn turn, const std::function<void()>& meanwhile) {
  if (has_ended()) return std::nullopt;
  run_.take_turn();
  vigil_.resume();
  tell(turn);
  while (!has_ended() && (turn.until == Turn::kEnd || reached() < turn.until)) {
    if (const std::int64_t needed = said("needs"); needed > turn.led) return needed;
    if (vigil_.look()) run_.stop();
    meanwhile();
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
  }
  return std::nullopt;
}

const Finished& Start::finished() {
  if (!finished_) finished_ = run_.finish();
  return *finished_;
}

void Start::require_success() {
  if (finished().status == 0) return;
  if (vigil_.has_stalled()) {
    throw std::runtime_error(fmt::format("{} took no step for {}, which is the --timeout. The end of its output:\n{}",
                                         options_.who, so_many(options_.vigil.timeout.value_or(0), "second"),
                                         last_words(finished().output)));
  }
  if (std::filesystem::space(options_.room).available < kFullBytes) {
    throw Exhausted(
        fmt::format("{} is full; set TMPDIR to a larger disk", std::filesystem::temp_directory_path().string()));
  }
  lockstep::require_success(finished(), options_.who);
}

}  // namespace lockstep
