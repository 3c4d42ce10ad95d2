#include <fmt/format.h>
#include <fulmen/cli/init.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>

#include <algorithm>
#include <array>
#include <dlfcn.h>
#include <fstream>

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

// Where find_package finds the library that is running: in an installation, or in its build folder.
std::optional<fs::path> package_folder() {
  Dl_info library{};
  if (dladdr(kVersion.data(), &library) == 0) return std::nullopt;
  std::error_code unknown;
  const fs::path folder = fs::canonical(library.dli_fname, unknown).parent_path();
  for (const char* name : {"cmake/fulmen", "package"}) {
    if (is_there(folder / name / "fulmen-config.cmake")) return folder / name;
  }
  return std::nullopt;
}

struct Tools {
  std::optional<fs::path> cmake;
  std::optional<fs::path> compiler;
};

// Those that built fulmen, as far as they are on this machine, or else those of its environment.
Tools tools_for(const fs::path& package) {
  std::ifstream built_with(package / "built-with.txt");
  std::array<std::string, 3> lines;
  for (std::string& line : lines) std::getline(built_with, line);
  const auto first_found = [&](const fs::path& used, const char* name) -> std::optional<fs::path> {
    if (is_there(used)) return used;
    const fs::path beside = (package / "../../../bin" / name).lexically_normal();
    return package.filename() == "fulmen" && is_there(beside) ? std::optional(beside)
                                                              : std::nullopt;
  };
  return {first_found(lines[1], "cmake"), first_found(lines[2], "c++")};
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
  const std::optional<fs::path> package = package_folder();
  const Tools tools = package ? tools_for(*package) : Tools();
  std::string options = package ? " " + shell_word("-Dfulmen_DIR=" + package->string()) : "";
  if (tools.compiler)
    options += " " + shell_word("-DCMAKE_CXX_COMPILER=" + tools.compiler->string());
  return fmt::format(
      R"(Wrote a module, a callback, data and a config. To build and train them:

  cd {0}
  {1} -B build -DCMAKE_BUILD_TYPE=Release{2}
  {1} --build build
  build/train fit --config config.yaml

With no compiler, "fulmen fit --config table.yaml" there trains on a table.
{3})",
      shell_word(fs::absolute(folder).lexically_normal().string()),
      shell_word(tools.cmake.value_or("cmake").string()), options,
      tools.cmake && tools.compiler
          ? ""
          : "Building takes CMake 3.25, make and a C++20 compiler. If you lack them: "
            "conda install cmake make cxx-compiler\n");
}

}  // namespace fulmen::detail
