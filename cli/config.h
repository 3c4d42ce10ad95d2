#pragma once

#include <fulmen/cli/catalog.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/trainer.h>

namespace fulmen::detail {

/// Whether `seed_everything`, which may be absent, leaves the seed to chance.
bool draws_seed(const Node* seed);
/// "last" or "best" if `ckpt_path` is one of those words, and not a path.
std::optional<std::string> search_word(const Node& ckpt_path);

/// The text entries of the checkpoint that `given` names as `ckpt_path`. Nothing if there is no
/// such checkpoint, or if it holds no config.
std::optional<FoundCheckpoint> checkpoint_with_config(
    const Node& given, const std::vector<std::filesystem::path>& run_dirs);

/// The config that a checkpoint holds.
Node saved_config(const FoundCheckpoint& checkpoint);

/// Whether a config has `text` as a value or a class.
bool has_value(const Node& node, const std::string& text);

/// The top level of a config.
struct Sections {
  std::string seed_everything = "true";
  Node trainer, amp, model, data, optimizer, lr_scheduler;
  std::optional<std::filesystem::path> ckpt_path;
  std::optional<std::filesystem::path> weights_path;
  bool weights_strict = true;
  std::string weights_prefix;
  /// Set if there is a `ckpt_path`. The file of `weights_path` then need not exist.
  bool may_resume = false;

  void describe(Schema& schema);
};

/// The `trainer` section: plain values, and lists of objects that are read apart.
struct TrainerSection {
  TrainerOptions options;
  Node logger, callbacks, plugins;

  void describe(Schema& schema);
};

/// Throws `error` again, with the place that it is about. `scope` is the whole config, or the
/// object at `section` in it.
[[noreturn]] void locate(const OptionError& error, const Node& scope,
                         const std::string& section = "");

/// Takes a command's own options out of the config, and reads them. Returns them as they were
/// typed.
Node take_options(Node& tree, const Schema& schema);

/// A class that the config names, with its options read and checked.
template <class Base, class... Args>
struct Choice {
  std::string section;
  std::string class_name;
  Node source;
  Blueprint<Base, Args...> blueprint;

  std::unique_ptr<Base> build(Args... args) const {
    try {
      return blueprint.build(args...);
    } catch (const OptionError& error) {
      locate(error, source, section);
    } catch (const InputError&) {
      throw;
    } catch (const std::exception&) {
      note(class_name + " failed in its constructor.");
      throw;
    }
  }
};

using OptimizerChoice = Choice<torch::optim::Optimizer, const std::vector<ParameterGroup>&>;

/// An entry of `optimizer.groups`.
struct GroupChoice {
  /// Of its parameters' names. Unset for the group that has all the rest.
  std::optional<std::vector<std::string>> patterns;
  /// The optimizer's, with the group's own in their place.
  OptimizerChoice options;
  Node written;

  bool has_the_rest() const { return !patterns; }
};

/// A whole config, read and checked, with nothing built yet.
struct Config {
  /// Throws InputError, with the file and line.
  Config(const Node& tree, const Catalog& catalog);

  /// Every option with its value: what `--print_config` prints and `config.yaml` holds. Text from
  /// the environment stays a reference.
  std::string to_text() const;
  Node to_tree() const;

  /// Agrees on the seed with the other ranks, sets it, and builds the model, if there is one, and
  /// the data.
  std::pair<std::unique_ptr<Module>, std::unique_ptr<DataModule>> seed_and_build();
  /// These build fresh callbacks, loggers, plugins and a fresh schedule.
  TrainerOptions trainer_options() const;
  RunOptions run_options() const;

  /// As it was typed.
  Node source;
  uint64_t seed = 0;
  TrainerOptions trainer;
  std::vector<Choice<Callback>> callbacks;
  std::vector<Choice<Logger>> loggers;
  std::vector<Choice<PrecisionPlugin>> plugins;
  /// Set only for a class that the user has added.
  std::optional<Choice<Strategy>> strategy;
  std::optional<Choice<Module>> model;
  std::optional<Choice<DataModule>> data;
  std::optional<OptimizerChoice> optimizer;
  std::vector<GroupChoice> groups;
  std::optional<Choice<LrScheduler>> lr_scheduler;
  std::optional<std::string> interval;
  std::optional<std::filesystem::path> ckpt_path;
  std::optional<std::filesystem::path> weights_path;
  bool weights_strict = true;
  std::string weights_prefix;
  // The results of `own_runs` and `config_files_of` for the command line.
  std::optional<std::vector<std::filesystem::path>> run_dirs;
  std::string config_files = "[]";
};

}  // namespace fulmen::detail
