#pragma once

#include <cstdint>
#include <filesystem>
#include <map>

namespace lockstep {

/// How a program is about to change what a path names.
enum class FileChange : std::uint8_t {
  Write,   ///< to the file, through any symbolic links
  Add,     ///< a folder or a link, if the name is free
  Remove,  ///< the name itself, or replace it; a folder only if it is empty
};

/// Keeps the trainings of two diffs from one path, since each would take the other's changes for the user's file.
class PathLocks {
 public:
  PathLocks();
  PathLocks(const PathLocks&) = delete;
  PathLocks& operator=(const PathLocks&) = delete;
  ~PathLocks();

  /// Waits for it. Throws std::runtime_error if that takes long.
  void lock(const std::filesystem::path& path) const;
  void release_all() const;

 private:
  int descriptor_;
};

/// Remembers files as they were before a run changed them, and puts them back. It keeps all that it knows in its
/// folder, so that another process can finish the work.
class Journal {
 public:
  Journal(std::filesystem::path folder, const PathLocks& locks);

  /// To be called before the change, with an absolute path. `early` says that training has not begun. Throws
  /// std::runtime_error if no copy can be kept.
  void keep(const std::filesystem::path& path, FileChange change, bool early);
  /// The same for a rename, which may move a whole folder.
  void keep_moved(const std::filesystem::path& from, const std::filesystem::path& to, bool early);

  /// Makes the files look as they did before the run, which waits meanwhile and may have some of them open.
  /// Throws std::runtime_error.
  void set_aside();
  [[nodiscard]] bool is_aside() const;
  /// Undoes `set_aside`. False if something else has taken the place of a file.
  bool bring_back();

  /// Undoes all changes, and removes its folder. What was made early stays if it is large, as a download is, or if the
  /// run never `trained`. Throws std::runtime_error if a file cannot be put back; its copy then stays in the folder.
  void restore(bool trained);

 private:
  void keep_one(const std::filesystem::path& path, bool early);

  std::filesystem::path folder_;
  std::map<std::filesystem::path, bool> kept_;  ///< and whether all its changes were early
  const PathLocks* locks_;
};

}  // namespace lockstep
