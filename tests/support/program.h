#pragma once

#include <fulmen/cli/app.h>

#include "support/errors.h"
#include "support/files.h"

namespace fulmen::test {

struct Result {
  int status;
  std::string out;
  std::string err;
};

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

inline testing::AssertionResult succeeded(const Result& result) {
  if (result.status == 0) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "exit status " << result.status << ": " << result.err;
}

}  // namespace fulmen::test
