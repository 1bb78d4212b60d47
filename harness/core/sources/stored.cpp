#include "harness/core/sources/stored.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "harness/core/report/json.hpp"
#include "harness/core/system/wording.hpp"
#include "harness/core/trace/layout.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

/// Plays a run back. What it is given to load only tells it which file to read, since the writer took the same.
class Playback final : public Follower {
 public:
  Playback(StoredSource& source, const Run& run)
      : source_(&source), run_(run), own_(source.trace_of(run)), trace_(own_) {}

  Record enter() override {
    if (next_ == 0 && left_.empty()) left_ = file(-1).taken;
    const Record& entering = file(next_).entering;
    if (next_ > 0 && !entering.empty()) return entering;
    // A follower enters with its leader's state, so its own replicas no longer count.
    return only(left_, [&](const std::string& key) {
      return holds_state(key) || (kind_of(key) == Kind::Replica && !trace_->header().follows);
    });
  }

  Record step() override { return left_ = file(next_++).taken; }
  Record evaluate() override { return file(next_ - 1).evaluation; }

  void load(const Record& state, std::int64_t step, const Variation& variation) override {
    run_.variation = variation;
    trace_ = source_->trace_of(run_);
    left_ = state;
    next_ = step;
  }
  Record follow(const Record& /*leader*/) override { return step(); }

  [[nodiscard]] Narrowed narrowed() const override {
    return {.to = own_->header().precision.value_or(Precision::Float64), .by = own_->header().narrowed_by};
  }
  [[nodiscard]] bool records_last() const override { return true; }

 private:
  const TraceStep& file(std::int64_t step) {
    if (read_ != std::pair{trace_, step} && !trace_->has_step(step)) {
      throw std::runtime_error(fmt::format("{} has only {}, fewer than the run that it belongs to",
                                           trace_->folder().string(), so_many(trace_->header().steps, "step")));
    }
    if (read_ != std::pair{trace_, step}) {
      last_ = trace_->read(step);
      read_ = {trace_, step};
    }
    return last_;
  }

  StoredSource* source_;
  Run run_;
  const Trace* own_;    ///< of the run that it was made for
  const Trace* trace_;  ///< of the variation that it last loaded
  std::int64_t next_ = 0;
  Record left_;
  std::pair<const Trace*, std::int64_t> read_{};
  TraceStep last_;
};

}  // namespace

StoredSource::StoredSource(fs::path folder, Producer producer)
    : folder_(std::move(folder)), producer_(std::move(producer)) {
  trace_of({});
}

void StoredSource::unfold(std::int64_t ranks) {
  unfolded_ = ranks;
  for (auto& item : traces_) item.second.unfold(ranks);
}

fs::path StoredSource::folder_of(const Run& run) const {
  return run.folder().empty() ? folder_ : folder_ / run.folder();
}

bool StoredSource::holds(const Run& run) const { return fs::exists(folder_of(run) / layout::kHeader); }

bool StoredSource::offers(const Run& run) const {
  if (producer_.write) return run.folder().empty() || producer_.offers(run);
  if (traces_.contains(run.folder())) return true;
  const Header& header = traces_.at("").header();
  // The folder may be there only for the runs within it.
  if (header.version == 1 || !fs::exists(folder_of(run)) ||
      (!holds(run) && std::ranges::all_of(fs::directory_iterator(folder_of(run)),
                                          [](const auto& entry) { return entry.is_directory(); })))
    return false;
  // A recording that broke off may have left a run half written, and is called unfinished for that.
  if (!header.closed) return holds(run) && Trace(folder_of(run)).header().closed;
  if (Trace(folder_of(run)).header().closed) return true;
  throw std::runtime_error(fmt::format("{} is not closed, though the trace around it is", folder_of(run).string()));
}

void StoredSource::write(const Run& run, const Trace* leader) {
  if (!producer_.write || holds(run)) return;
  if (leader != nullptr) std::ignore = leader->has_step(-1);  // it may have to start again too
  producer_.write(run, folder_of(run), leader);
}

Trace* StoredSource::trace_of(const Run& run) {
  const std::string name = run.folder();
  if (producer_.cuts_in_default && run.has_only_cuts()) return trace_of({});
  if (traces_.contains(name)) return &traces_.at(name);
  const Trace* leader = producer_.leader_of(*this, run);
  write(run, leader);
  Trace& trace = traces_.try_emplace(name, folder_of(run)).first->second;
  if (producer_.write) {
    trace.keep_up([this, run, leader](std::int64_t step) {
      write(run, leader);
      producer_.reach(run, step);
    });
  }
  trace.unfold(unfolded_);
  if (leader != nullptr) {
    trace.borrow_from(*leader);
  } else if (producer_.write && !name.empty()) {
    trace.borrow_from(traces_.at(""));
  }
  return &trace;
}

std::unique_ptr<Follower> StoredSource::follow(const Run& run) { return std::make_unique<Playback>(*this, run); }

std::optional<Judgement> StoredSource::audit(std::int64_t steps) {
  if (trace().header().audit.empty()) return std::nullopt;
  try {
    const auto found = nlohmann::json::parse(trace().header().audit).get<Judgement>();
    if (found.finding && found.finding->cause != Cause::KernelError)
      throw std::runtime_error("its cause is no kernel-error");
    return found.finding && found.finding->step >= steps ? std::nullopt : std::optional(found);
  } catch (const std::exception& error) {
    throw std::runtime_error(
        fmt::format("{}: its 'audit' is wrong: {}", (folder_ / layout::kHeader).string(), error.what()));
  }
}

std::string StoredSource::why_unrepeatable() const { return traces_.at("").header().unrepeatable; }

}  // namespace lockstep
