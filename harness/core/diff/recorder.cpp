#include "harness/core/diff/recorder.hpp"

#include "harness/core/system/files.hpp"

namespace lockstep {

void unpack_recorder(const std::filesystem::path& folder) {
  static const std::vector<std::pair<std::string_view, std::string_view>> kSources{
#include "recorder_sources.inc"
  };
  for (const auto& [name, text] : kSources) {
    std::filesystem::create_directories((folder / name).parent_path());
    replace_file(folder / name, {text});
  }
  std::filesystem::rename(folder / "lockstep/_start_up.py", folder / "sitecustomize.py");
}

}  // namespace lockstep
