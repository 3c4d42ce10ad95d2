#pragma once

#include <fulmen/trainer/context.h>

#include <memory>

namespace fulmen {

class Experiment;
class Trainer;

/// A fit whose loop belongs to your program. `Trainer::start_fit` makes one.
///
///     FitSession session = trainer.start_fit(module);
///     while (session.train(simulation.next_batch())) simulation.draw();
///     session.finish();
///
/// The result is that of one `fit` on the same batches, bit for bit. For that, training keeps
/// random numbers of its own, which your draws between the calls do not disturb.
class FitSession {
 public:
  FitSession(FitSession&& other) noexcept;
  FitSession& operator=(FitSession&& other) noexcept;
  /// Finishes the fit if that is still to do, and only warns if it fails.
  ~FitSession();

  /// Trains on one batch, with the step, hooks, logs, validation and checkpoints that are due after
  /// it. Returns false once the fit is at a limit or has stopped early; a further batch then
  /// throws.
  bool train(const Batch& batch, bool ends_epoch = false);
  /// Whether it takes more batches.
  bool is_running() const;

  /// For `metrics`, `predict`, `save_checkpoint` and the like, between the batches.
  Context& context() const;

  /// A copy of the weights and the preprocessing, for a `Predictor` on any thread.
  State snapshot() const { return context().snapshot(); }

  /// Calls the hooks that end a fit, saves, and lets go of the module. Returns the latest metrics.
  Metrics finish();

 private:
  friend class Experiment;
  friend class Trainer;
  class Impl;
  explicit FitSession(std::unique_ptr<Impl> impl);
  Impl& open_session() const;

  /// Keeps the module and the data of an Experiment alive.
  std::shared_ptr<void> owner_;
  std::unique_ptr<Impl> impl_;
};

}  // namespace fulmen
