#pragma once

#include <sys/types.h>

#include <cstdint>
#include <lockstep/named.hpp>
#include <optional>
#include <stdexcept>
#include <string>
#include <vector>

namespace lockstep {

struct Finished {
  int status;  ///< as a shell gives it
  std::string output;
};

/// The machine ran out of disk or memory, which says nothing of the program that it happened to.
struct Exhausted : std::runtime_error {
  using std::runtime_error::runtime_error;
};

/// Runs that were alive at once got in each other's way, so they must be made one after the other. It is no
/// std::exception, so that no check takes it for a failed run.
struct Crowded {
  bool all = true;  ///< and not only those of one check, which can simply be made again
};

/// Whether a program's output says that it ran out of memory or disk.
bool tells_of_exhaustion(const std::string& output);

enum class Errors : std::uint8_t { Captured, Shown };

/// The child writes to the descriptor `output`, which is closed here. Without an `input`, it reads this process's.
pid_t start_process(const std::vector<std::string>& arguments, const Named<std::string>& variables, Errors errors,
                    int output, std::optional<int> input = {});

/// The status from waitpid with these options, if it gives one. It clears up after a child that has ended.
std::optional<int> wait_for_child(pid_t child, int options = 0);

/// What a shell makes of a status from waitpid.
int shell_status(int status);

/// Runs a program to its end, with some more variables. It is killed if this process ends first.
Finished run_process(const std::vector<std::string>& arguments, const Named<std::string>& variables = {},
                     Errors errors = Errors::Captured);

/// The end of a program's output, for an error message.
std::string last_words(const std::string& output);

/// Throws std::runtime_error, with the end of its output, unless it ended with status 0. That is Exhausted
/// if the output says so, or if it was killed as the kernel does for want of memory.
void require_success(const Finished& run, const std::string& who);

/// A program that runs beside this one, and answers lines on its standard input with lines of output. It is killed at
/// the end of the scope, or if this process ends first.
class Conversation {
 public:
  explicit Conversation(const std::vector<std::string>& arguments);
  Conversation(const Conversation&) = delete;
  Conversation& operator=(const Conversation&) = delete;
  ~Conversation();

  void say(const std::string& line) const;
  /// The rest of its next line that begins with `prefix`; nothing if it ends first.
  std::optional<std::string> await(const std::string& prefix);
  /// All that it has printed so far, with its errors.
  [[nodiscard]] const std::string& output() const { return output_; }

 private:
  int socket_;
  pid_t child_;
  std::string output_;
  std::size_t heard_ = 0;
};

}  // namespace lockstep
