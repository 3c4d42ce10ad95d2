#pragma once

#include <stdexcept>
#include <string>
#include <utility>

namespace fulmen {

/// A run failed. The program exits with status 1.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// A config or an input file is at fault. The program exits with status 2.
class InputError : public Error {
 public:
  using Error::Error;
};

/// One option is at fault. Throw it from a constructor or from `setup`, and the program adds the
/// file and line. `problem` continues the sentence: "must be a multiple of n_head".
class OptionError : public InputError {
 public:
  OptionError(std::string option, std::string problem)
      : InputError("option '" + option + "' " + problem),
        option_(std::move(option)),
        problem_(std::move(problem)) {}

  const std::string& option() const { return option_; }
  const std::string& problem() const { return problem_; }

 private:
  std::string option_;
  std::string problem_;
};

/// A signal has ended a fit, whose state is saved. The program exits with status 128 + the signal.
class Interrupted : public Error {
 public:
  Interrupted(int signal, const std::string& message) : Error(message), signal_(signal) {}

  int signal() const { return signal_; }

 private:
  int signal_;
};

}  // namespace fulmen
