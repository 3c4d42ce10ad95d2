#pragma once

#include <fulmen/cli/app.h>

#include <sstream>

#include "support/errors.h"
#include "support/files.h"

namespace fulmen::test {

struct Result {
  int status;
  std::string out;
  std::string err;
};

/// A fit that a limit has stopped while its loss scale was still too high fails, but has saved.
inline bool has_made_no_step(const Result& result) {
  return result.status == 1 && result.err.find("lower amp.init_scale") != std::string::npos;
}

inline Result run(const std::vector<std::string>& arguments, const App& app = App()) {
  Result result{};
  testing::internal::CaptureStdout();
  result.err = stderr_of([&] { result.status = app.run(arguments); });
  result.out = testing::internal::GetCapturedStdout();
  return result;
}

/// Runs a command on a config, with `folder` as the root of its runs.
inline Result run_in(const TempDir& folder, const std::string& command, const fs::path& config,
                     const std::vector<std::string>& more = {}, const App& app = App()) {
  std::vector<std::string> arguments = {command, "--config", config, "--trainer.default_root_dir",
                                        folder.path()};
  arguments.insert(arguments.end(), more.begin(), more.end());
  return run(arguments, app);
}

/// Every class that `--help` lists.
inline std::vector<std::string> registered_classes() {
  const std::string overview = run({"--help"}).out;
  std::istringstream lines(overview.substr(overview.find("Classes for")));
  std::vector<std::string> names;
  for (std::string line; std::getline(lines, line);) {
    if (line.starts_with("  ")) names.push_back(line.substr(2, line.find(' ', 2) - 2));
  }
  return names;
}

/// A reference case's config: an Mlp on its own data and first weights.
inline fs::path mlp_config() { return source_path("tests/reference/cases/fp32_sgd/config.yaml"); }

inline testing::AssertionResult succeeded(const Result& result) {
  if (result.status == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "exit status " << result.status << ": " << result.err;
}

}  // namespace fulmen::test
