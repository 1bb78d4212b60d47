#include "harness/core/history/store.hpp"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

#include "harness/core/system/files.hpp"
#include "harness/core/trace/json_text.hpp"

namespace lockstep {
namespace {

namespace fs = std::filesystem;

/// A history that is being rewritten.
class Revision {
 public:
  explicit Revision(const fs::path& file)
      : file_(fs::weakly_canonical(fs::absolute(file))),  // so that a link stays one
        lock_(file_.parent_path()),
        text_(fs::exists(file_) && !fs::is_empty(file_) ? read_file(file_, kLargestHistory)
                                                        : "time,commit,name,machine,samples_per_second\n"),
        history_(parse_history(text_, file)),
        sheet_(Sheet::find_in(text_)) {}

  [[nodiscard]] const History& history() const { return history_; }

  /// Sets some cells of a row, and adds the columns that the file lacks.
  void fill(Cells& cells, const HistoryRow& entry) {
    for (const auto& [column, value] : entry) {
      const std::size_t place = sheet_.column(column);
      if (place == sheet_.header.size()) sheet_.header.push_back(column);
      cells.resize(std::max(cells.size(), place + 1));
      cells[place] = std::visit([&](const auto& each) { return spelt(each); }, value);
    }
  }

  void save(const std::set<std::size_t>& lines, const HistoryRow& change, const std::vector<HistoryRow>& added) {
    Cells cells;
    fill(cells, change);
    std::vector<Cells> new_rows(added.size());
    for (std::size_t i = 0; i < added.size(); ++i) fill(new_rows[i], added[i]);

    std::string text(std::as_const(text_).data(), sheet_.rows.start());
    const auto write = [&](Cells& row) {
      row.resize(std::max(row.size(), sheet_.header.size()));
      text += csv_row(row, sheet_.rows.delimiter());
    };
    write(sheet_.header);
    while (sheet_.rows.next(cells)) {
      if (lines.contains(sheet_.rows.line())) fill(cells, change);
      write(cells);
    }
    std::ranges::for_each(new_rows, write);
    if (text.size() > kLargestHistory) {
      throw std::runtime_error(fmt::format("{} would pass the limit of {} bytes", file_.string(), kLargestHistory));
    }
    parse_history(text, file_);  // what could not be read again is not written
    replace_file(file_, {text}, Outlasts::PowerCut);
  }

 private:
  static std::string spelt(const std::string& text) { return guarded(as_utf8(text)); }

  /// Never with three decimals, which could pass for a group of thousands.
  [[nodiscard]] std::string spelt(double number) const {
    std::string text = fmt::format("{:.{}f}", number, number == std::floor(number) ? 0 : number < 100 ? 5 : 2);
    if (history_.decimal_comma) std::ranges::replace(text, '.', ',');
    return text;
  }

  fs::path file_;
  FolderLock lock_;
  std::string text_;
  History history_;
  Sheet sheet_;
};

}  // namespace

void append_to_history(const fs::path& file, const std::vector<HistoryRow>& entries) {
  fs::create_directories(fs::absolute(file).parent_path());
  Revision(file).save({}, {}, entries);
}

void accept_in_history(const fs::path& file, const std::string& reason,
                       const std::function<std::set<std::size_t>(History)>& choose) {
  Revision revision(file);
  revision.save(choose(revision.history()), {{"accepted", reason}}, {});
}

}  // namespace lockstep
