#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// The git checkout that holds the current folder. It is only read, but for objects that a partial clone fetches.
/// Commits are full hashes.
class Repository {
 public:
  /// Throws UsageError if there is none.
  Repository();

  /// Throws UsageError, naming the flag, if `name` is no commit.
  [[nodiscard]] std::string resolve(const std::string& flag, const std::string& name) const;
  [[nodiscard]] bool is_ancestor(const std::string& older, const std::string& newer) const;
  /// Its short hash and subject.
  [[nodiscard]] std::string title(const std::string& commit) const;
  [[nodiscard]] std::vector<std::string> parents(const std::string& commit) const;
  /// Their last common ancestor, if they have one.
  [[nodiscard]] std::optional<std::string> fork_of(const std::string& one, const std::string& other) const;
  /// `bad` and those of its ancestors that descend from a good one and lead to none. The first halves them best.
  [[nodiscard]] std::vector<std::string> suspects(const std::string& bad, const std::vector<std::string>& good) const;
  /// Makes a checkout of its own in a new folder, which borrows this one's objects. Throws UsageError if a
  /// partial clone cannot fetch the commit's files.
  void check_out(const std::string& commit, const std::filesystem::path& folder) const;

 private:
  std::string folder_;
};

/// The start of a shell command that goes to a checkout. git's variables, as in a hook, would lead back to the user's.
std::string entering(const std::filesystem::path& folder);

}  // namespace lockstep
