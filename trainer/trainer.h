#pragma once

#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/fit_session.h>
#include <fulmen/trainer/logger.h>
#include <fulmen/trainer/run_options.h>

#include <functional>

namespace fulmen {

namespace detail {
struct TrainerParts;

}  // namespace detail

/// The validation data of a fit: none, one loader, or several, as in `std::vector{first, second}`.
struct ValLoaders {
  // NOLINTBEGIN(google-explicit-constructor)
  ValLoaders(std::nullopt_t /*none*/ = std::nullopt) {}
  ValLoaders(const DataLoader& one) : all{one} {}
  ValLoaders(const std::optional<DataLoader>& one)
      : ValLoaders(one ? ValLoaders(*one) : ValLoaders()) {}
  ValLoaders(std::vector<DataLoader> several) : all(std::move(several)) {}
  // NOLINTEND(google-explicit-constructor)

  std::vector<DataLoader> all;
};

/// Runs a module's steps and hooks over its data.
class Trainer {
 public:
  /// Throws InputError if an option is out of range. With several `devices` and no launcher, it
  /// starts this program again as that many workers, and exits with their status when they end.
  explicit Trainer(const TrainerOptions& options = {});
  Trainer(const Trainer&) = delete;
  Trainer& operator=(const Trainer&) = delete;
  ~Trainer();

  /// Each fit counts from step 0, unless it resumes, and gets a run folder of its own.
  /// Returns the latest value of every metric. On SIGTERM, SIGINT or SIGUSR1 it finishes the
  /// window, saves, and throws Interrupted.
  Metrics fit(Module& module, DataModule& data, const RunOptions& run = {});
  Metrics fit(Module& module, const DataLoader& train, const ValLoaders& val = {},
              const RunOptions& run = {});

  /// Begins a fit that your program feeds batch by batch. Of `data`, only the validation is used.
  /// The module and the data must outlive the session.
  FitSession start_fit(Module& module, const RunOptions& run = {});
  FitSession start_fit(Module& module, DataModule& data, const RunOptions& run = {});

  // These write into the folder of this Trainer's last fit, if there was one.
  Metrics validate(Module& module, DataModule& data, const RunOptions& run = {});
  Metrics validate(Module& module, const DataLoader& loader, const RunOptions& run = {});
  Metrics test(Module& module, DataModule& data, const RunOptions& run = {});
  Metrics test(Module& module, const DataLoader& loader, const RunOptions& run = {});
  /// The predictions are on the CPU. Every rank gets all of them, in order.
  std::vector<Batch> predict(Module& module, DataModule& data, const RunOptions& run = {});
  std::vector<Batch> predict(Module& module, const DataLoader& loader, const RunOptions& run = {});

  /// The `version_N` folder, once something has been written to it.
  std::optional<std::filesystem::path> run_dir() const;

 private:
  friend class Experiment;

  // Shared with a FitSession, which may outlive this.
  std::shared_ptr<detail::TrainerParts> parts_;
};

}  // namespace fulmen
