#include <fmt/format.h>
#include <fulmen/cli/init.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>

#include <algorithm>

#include "build_facts.h"

namespace fulmen::detail {
namespace {

namespace fs = std::filesystem;

std::string shell_word(std::string_view text) {
  const auto is_plain = [](unsigned char letter) {
    return std::isalnum(letter) != 0 ||
           std::string_view("/._-+=:@").find(static_cast<char>(letter)) != std::string::npos;
  };
  if (std::ranges::all_of(text, is_plain)) return std::string(text);
  std::string quoted = "'";
  for (const char letter : text) quoted += letter == '\'' ? R"('\'')" : std::string(1, letter);
  return quoted + "'";
}

bool is_there(const fs::path& path) {
  std::error_code unreadable;
  return fs::exists(fs::symlink_status(path, unreadable));
}

// With the tools and the fulmen that this program was built with, as far as they are on this
// machine.
std::string configure_options() {
  std::error_code unknown;
  const fs::path program = fs::read_symlink("/proc/self/exe", unknown);
  std::string options;
  for (const fs::path& package :
       {program.parent_path() / kInstalledPackage, fs::path(kBuiltPackage)}) {
    if (options.empty() && is_there(package / "fulmen-config.cmake"))
      options = " " + shell_word("-Dfulmen_DIR=" + package.lexically_normal().string());
  }
  if (is_there(kCompilerProgram))
    options += " " + shell_word(fmt::format("-DCMAKE_CXX_COMPILER={}", kCompilerProgram));
  return options;
}

}  // namespace

std::string init_project(const fs::path& folder) {
  for (const StarterFile& file : kStarterFiles) {
    if (!is_there(folder / file.name)) continue;
    throw InputError(
        fmt::format("{}: is there already, and init replaces nothing. Name a new folder.",
                    (folder / file.name).string()));
  }
  prepare_folder(folder);
  for (const StarterFile& file : kStarterFiles)
    write_file_atomically(folder / file.name, {file.text});
  return fmt::format(R"(Wrote a module, a callback, data and a config. To build and train them:

  cd {0}
  {1} -B build -DCMAKE_BUILD_TYPE=Release{2}
  {1} --build build
  build/train fit --config config.yaml
)",
                     shell_word(fs::absolute(folder).lexically_normal().string()),
                     is_there(kCmakeProgram) ? shell_word(kCmakeProgram) : "cmake",
                     configure_options());
}

}  // namespace fulmen::detail
