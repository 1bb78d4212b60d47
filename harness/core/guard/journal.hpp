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

/// Remembers files as they were before a run changed them, and puts them back. It keeps all that it knows in its
/// folder, so that another process can finish the work.
class Journal {
 public:
  explicit Journal(std::filesystem::path folder);
  Journal(const Journal&) = delete;
  Journal& operator=(const Journal&) = delete;
  ~Journal();

  /// To be called before the change, with an absolute path. `early` says that training has not begun. Throws
  /// std::runtime_error if no copy can be kept.
  void keep(const std::filesystem::path& path, FileChange change, bool early);
  /// The same for a rename, which may move a whole folder.
  void keep_moved(const std::filesystem::path& from, const std::filesystem::path& to, bool early);

  /// Undoes all changes since the last call. What was made early stays if it is large, as a download is, or if the
  /// run never `trained`. Throws std::runtime_error if a file cannot be put back; its copy then stays in the folder.
  void restore(bool trained);

 private:
  void keep_one(const std::filesystem::path& path, bool early);
  void lock(const std::filesystem::path& path) const;

  std::filesystem::path folder_;
  std::map<std::filesystem::path, bool> kept_;  ///< and whether all its changes were early
  int locks_;
};

}  // namespace lockstep
