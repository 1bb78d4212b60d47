#include "harness/core/system/files.hpp"

#include <fcntl.h>
#include <fmt/format.h>
#include <sys/file.h>
#include <unistd.h>

#include <cstdio>
#include <fstream>
#include <system_error>

namespace lockstep {

namespace fs = std::filesystem;

std::string read_file(const fs::path& file, std::uintmax_t most) {
  if (!fs::is_regular_file(file)) {
    throw std::runtime_error(file.string() + (fs::exists(file) ? " is not a file" : " does not exist"));
  }
  const std::uintmax_t size = fs::file_size(file);
  if (size > most) throw std::runtime_error(fmt::format("{} has {} bytes; the limit is {}", file.string(), size, most));
  std::string bytes(size, '\0');
  if (!std::ifstream(file, std::ios::binary).read(bytes.data(), std::ssize(bytes))) {
    throw std::system_error(errno, std::generic_category(), "could not read " + file.string());
  }
  return bytes;
}

void replace_file(const fs::path& file, const std::vector<std::string_view>& parts, Outlasts outlasts) {
  const fs::path partial = file.string() + ".partial";
  std::FILE* stream = std::fopen(partial.c_str(), "wbe");
  bool whole = stream != nullptr;
  for (const std::string_view part : parts) {
    whole = whole && (part.empty() || std::fwrite(part.data(), part.size(), 1, stream) == 1);
  }
  whole = whole && std::fflush(stream) == 0 && (outlasts == Outlasts::Kill || fsync(fileno(stream)) == 0);
  const int problem = errno;
  if (stream != nullptr) whole = std::fclose(stream) == 0 && whole;
  if (!whole) {
    std::error_code ignored;
    fs::remove(partial, ignored);
    throw std::system_error(problem, std::generic_category(), "could not write " + file.string());
  }
  if (fs::exists(file)) fs::permissions(partial, fs::status(file).permissions());
  fs::rename(partial, file);
}

TemporaryFolder::TemporaryFolder() {
  if (mkdtemp(path_.data()) == nullptr)
    throw std::system_error(errno, std::generic_category(), "could not make " + path_);
}

TemporaryFolder::~TemporaryFolder() {
  std::error_code ignored;
  fs::remove_all(path_, ignored);
}

FolderLock::FolderLock(const fs::path& folder) : descriptor_(open(folder.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ >= 0 && flock(descriptor_, LOCK_EX) == 0) return;
  const int problem = errno;
  close(descriptor_);
  throw std::system_error(problem, std::generic_category(), "could not lock " + folder.string());
}

FolderLock::~FolderLock() { close(descriptor_); }

}  // namespace lockstep
