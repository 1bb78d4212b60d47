#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// Throws std::runtime_error, naming the file, if it cannot be read or has more than `most` bytes.
std::string read_file(const std::filesystem::path& file, std::uintmax_t most);

enum class Outlasts : std::uint8_t { Kill, PowerCut };

/// Writes the parts under another name, and then renames the file, so that it appears whole or not at all.
void replace_file(const std::filesystem::path& file, const std::vector<std::string_view>& parts,
                  Outlasts outlasts = Outlasts::Kill);

/// A new folder among the temporary files, which is removed at the end of the scope.
class TemporaryFolder {
 public:
  TemporaryFolder();
  TemporaryFolder(const TemporaryFolder&) = delete;
  TemporaryFolder& operator=(const TemporaryFolder&) = delete;
  ~TemporaryFolder();

  std::string operator/(const std::string& name) const { return path_ + "/" + name; }

 private:
  std::string path_ = std::filesystem::temp_directory_path() / "lockstep-XXXXXX";
};

/// While it lives, others who lock the same folder wait. The system releases it if the process dies.
class FolderLock {
 public:
  explicit FolderLock(const std::filesystem::path& folder);
  FolderLock(const FolderLock&) = delete;
  FolderLock& operator=(const FolderLock&) = delete;
  ~FolderLock();

 private:
  int descriptor_;
};

}  // namespace lockstep
