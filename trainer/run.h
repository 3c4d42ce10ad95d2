#pragma once

#include <c10/util/ScopeExit.h>
#include <fulmen/core/profiler.h>
#include <fulmen/plugins/precision_plugin.h>
#include <fulmen/precision/autocast.h>
#include <fulmen/precision/operand_casts.h>
#include <fulmen/trainer/checkpoint/checkpoint_loader.h>
#include <fulmen/trainer/hooks/overrides.h>
#include <fulmen/trainer/logging/loop_metrics.h>
#include <fulmen/trainer/logging/pending_logs.h>
#include <fulmen/trainer/logging/run_output.h>
#include <fulmen/trainer/loops/backlog.h>
#include <fulmen/trainer/module_on_device.h>
#include <fulmen/trainer/optimization.h>
#include <fulmen/trainer/placement.h>
#include <fulmen/trainer/run_state.h>
#include <fulmen/trainer/trainer.h>

#include <algorithm>
#include <set>
#include <span>

namespace fulmen::detail {

struct FitPlan;

/// What a Trainer keeps from one call to the next.
struct Equipment {
  TrainerOptions options;
  Placement placement;
  std::vector<std::shared_ptr<Callback>> callbacks;
  std::shared_ptr<PrecisionPlugin> precision;
  RunOutput output;
  /// Where the last fit ended, which later evaluations are logged at.
  int64_t last_epoch = 0;
  int64_t last_global_step = 0;
  std::optional<std::filesystem::path> last_fit_folder;
};

/// What the loops tell the hooks, through Context.
struct Status {
  int64_t epoch = 0;
  int64_t global_step = 0;
  int64_t num_batches = 0;
  /// Validation or test batches so far, which number the rows of their per-step metrics.
  int64_t evaluated_batches = 0;
  std::optional<int64_t> planned_steps;
  bool sanity_checking = false;
  bool has_validation = false;
  bool stop_requested = false;
  /// Decided once for each batch, from `on_train_batch_end` on.
  std::optional<bool> validation_is_due;
  MetricStore metrics;

  /// Where `log` goes. With none, a value gets a row of its own.
  LoopMetrics* loop_metrics = nullptr;
  bool in_training = false;
  bool drops_logs = false;
  // What `setup` has asked for.
  std::map<int64_t, int64_t> accumulation;
  std::vector<NamedGroup> named_groups;
  /// What the latest batch came from.
  std::shared_ptr<const Dataset> dataset;
  // Set during a fit.
  const FitPlan* plan = nullptr;
  Optimization* optimization = nullptr;
  const Stateful* fit_state = nullptr;
};

/// The precision's settings for a forward pass, while it lives.
struct [[nodiscard]] ForwardScope {
  AutocastGuard autocast;
  OperandCasts casts;
};

/// One Trainer call: it passes hooks on, and gives them their Context. The loops drive it.
class Run final : public Context {
 public:
  Run(Equipment& equipment, Module& module, DataModule& data, Stage stage,
      const RunOptions& options);
  ~Run() override;

  /// Calls `loop` between `setup` and `teardown`.
  void execute(const std::function<void()>& loop);

  /// Calls a hook on the callbacks, then on the module, then on the callbacks that save.
  template <class... Parameters, class... Arguments>
  void call(std::string_view name, void (Hooks::*hook)(Context&, Parameters...),
            Arguments&&... arguments) {
    call_on(listeners_, name, hook, arguments...);
  }
  /// The same for a hook that every rank calls. They agree before the callbacks that save, which
  /// must all see the same metrics.
  template <class... Parameters, class... Arguments>
  void call_together(std::string_view name, void (Hooks::*hook)(Context&, Parameters...),
                     Arguments&&... arguments) {
    const std::span all(listeners_);
    call_on(all.first(all.size() - savers_), name, hook, arguments...);
    agree(name);
    call_on(all.last(savers_), name, hook, arguments...);
  }
  /// For one that is not called for each batch: nothing is left pending afterwards.
  void call_and_settle(std::string_view name, void (Hooks::*hook)(Context&)) {
    call_together(name, hook);
    agree_and_settle(name);
  }
  template <class... Parameters>
  bool is_heard(void (Hooks::*hook)(Context&, Parameters...)) const {
    return std::ranges::any_of(listeners_, [&](const Hooks* listener) {
      return overrides(*listener, plain_hooks_, hook);
    });
  }

  bool has_listener(const std::string& name) const;

  /// Whether a hook on any rank may act on a batch's metrics, ahead of the callbacks that save.
  bool batch_end_needs_metrics() const;
  /// Where the ranks meet: they pool their logged values, their requests to stop and their signals.
  void agree(std::string_view moment);
  void agree_and_settle(std::string_view moment);
  /// The signal that is to end the fit, or 0.
  int signal() const;
  /// The loader as this rank is to use it. All ranks must call it.
  DataLoader shared_out(DataLoader loader) const;
  /// While `look` runs, the Context shows what is known already, and does not wait for the device.
  void glance(const std::function<void()>& look) const;

  /// Stage 2, between its hooks.
  void backward(const Loss& loss, const std::function<void()>& pass);
  /// Gives the stepper the clips that it can apply itself. Returns the rest of stage 5, if any.
  Stepper::Hook set_up_stage_five();

  /// Runs user code, and notes whose it is in case it throws.
  decltype(auto) blame(const auto& owner, std::string_view name, const auto& code) {
    const Span span(name, typeid(owner));
    return blame_untimed(owner, name, code);
  }
  decltype(auto) blame_untimed(const auto& owner, std::string_view name, const auto& code) {
    const auto acquit =
        c10::make_scope_exit([this, outer = std::exchange(culprit_, {&typeid(owner), name}),
                              failures = std::uncaught_exceptions()] {
          if (std::uncaught_exceptions() == failures) culprit_ = outer;
          group().note_activity(outer.owner, outer.hook);
        });
    group().note_activity(&typeid(owner), name);
    return code();
  }
  /// The same, and ends the run if the code has broken the order of the step.
  void watch(const Hooks& owner, std::string_view name, const auto& code) {
    blame(owner, name, [&] {
      try {
        code();
      } catch (...) {
        // Whatever a stray step throws, the step is the thing to mend.
        refuse_stray_step();
        throw;
      }
      check_order();
    });
  }

  /// Throws if the code that is running has stepped an optimizer or changed scaled gradients.
  void check_order();
  /// Once an optimizer has stepped by itself, this throws for good.
  void refuse_stray_step(std::string_view suspect = "");

  ForwardScope forward_scope() const;
  /// The loader's next batch, as the module is to see it.
  std::optional<Batch> next_batch(DataLoader& loader);
  Batch prepared(const Batch& batch) const;

  /// Makes the run folder now if the run is to write to it, so that it fails now if it cannot.
  void open_output();
  void write_row(Metrics row, int64_t step);
  void write_skip(const StepOutcome& outcome, int64_t step);
  /// The step that a row between windows belongs to: the last one, or the one that is open.
  int64_t row_step() const;

  Status& status() { return status_; }
  Backlog& backlog() { return backlog_; }
  Group& group() const { return *equipment_.placement.group; }
  RunState& state() { return state_; }
  CheckpointLoader& loader() { return loader_; }
  Stepper& stepper() const { return stepper_of(*equipment_.precision); }
  PrecisionPlugin& precision() const { return *equipment_.precision; }
  const RunOptions& run_options() const { return run_options_; }
  const std::vector<std::shared_ptr<Callback>>& callbacks() const { return equipment_.callbacks; }

  Module& module() const override { return module_; }
  DataModule& data() const override { return data_; }
  const TrainerOptions& options() const override { return equipment_.options; }
  Stage stage() const override { return stage_; }
  bool sanity_checking() const override { return status_.sanity_checking; }
  bool has_validation() const override { return status_.has_validation; }
  bool validation_is_due() const override { return status_.validation_is_due.value_or(false); }
  c10::Device device() const override { return equipment_.placement.device; }
  int64_t global_rank() const override { return group().rank(); }
  int64_t world_size() const override { return group().size(); }
  at::Tensor all_reduce(const at::Tensor& value, Reduce reduce) override;
  at::Tensor all_gather(const at::Tensor& rows) override;
  int64_t current_epoch() const override { return status_.epoch; }
  int64_t global_step() const override { return status_.global_step; }
  int64_t skipped_steps() const override { return settled_stepper().skipped_windows(); }
  std::optional<int64_t> planned_steps() const override { return status_.planned_steps; }
  int64_t num_batches() const override { return status_.num_batches; }
  double loss_scale() const override { return settled_stepper().loss_scale(); }
  size_t optimizer_count() const override;
  std::string optimizer_name(size_t optimizer) const override;
  int64_t applied_steps(size_t optimizer) const override;
  std::vector<GroupSettings> group_settings(size_t optimizer) const override;
  double gradient_clip_val(size_t optimizer) const override;
  void hold_learning_rate(size_t optimizer, size_t group, std::optional<double> rate) override;
  void add_group(const std::string& name, std::vector<at::Tensor> parameters) override;
  void schedule_accumulation(const std::map<int64_t, int64_t>& batches_from_epoch) override;
  State weights() const override;
  void set_weights(const State& weights) override;
  bool forward_training_data() override;
  void log_row(Metrics row, int64_t step) override;
  void log_histogram(const std::string& name, const at::Tensor& values) override;
  const Metrics& metrics() const override;
  std::optional<Measurement> measurement(const std::string& name) const override;
  Metrics progress_bar_metrics() const override;
  void request_stop() override;
  const std::filesystem::path& run_dir() override { return equipment_.output.folder(); }
  const std::optional<std::filesystem::path>& ckpt_path() const override {
    return loader_.ckpt_path();
  }
  void save_checkpoint(const std::filesystem::path& path, bool weights_only) override {
    state_.save(path, weights_only);
  }
  Batch predict(const Batch& batch) override;

 private:
  struct Culprit {
    const std::type_info* owner = nullptr;
    std::string_view hook;
    std::string text() const;
  };

  void call_on(std::span<Hooks* const> listeners, std::string_view name, auto hook,
               auto&... arguments) {
    for (Hooks* listener : listeners) {
      if (overrides(*listener, plain_hooks_, hook))
        watch(*listener, name, [&] { (listener->*hook)(*this, arguments...); });
    }
  }
  /// For a hook that asks sooner than the loop would.
  void catch_up() const;
  const Stepper& settled_stepper() const;

  void require_setup(std::string_view call) const;

  /// True, with a warning the first time, for a column that the trainer writes.
  bool refuses_name(const std::string& name);
  bool defers_logs() const { return group().is_job() || backlog_.runs_ahead(); }
  void record(const std::string& name, double value, const at::Tensor& tensor,
              const LogOptions& options) override;
  void file(const LogEntry& entry, LoopMetrics* loop, int64_t step, int64_t batches);
  void file_later(SharedLogs logs);
  void share_random_state();
  std::vector<at::Tensor> tensors_of_ranks(std::string_view call, const at::Tensor& own) const;

  void set_up_and_run(const std::function<void()>& loop);
  /// Tears down the data or one listener, or flushes the logs. False once all of that is done.
  bool close_next_part();
  void lock_root();
  void report_profile();
  void wind_down_after(const std::exception& error);
  /// The file of the batch that a step has failed on, or "".
  std::string source_of_failed_batch() const;

  Equipment& equipment_;
  Module& module_;
  DataModule& data_;
  Stage stage_;
  const RunOptions& run_options_;
  std::vector<Hooks*> listeners_;
  size_t savers_ = 0;
  const Hooks plain_hooks_;
  std::optional<Profiler> profiler_;
  // A hook that only reads may still bring these up to date.
  mutable Status status_;
  mutable Backlog backlog_;
  mutable bool is_glancing_ = false;
  PendingLogs pending_logs_;
  bool wants_to_stop_ = false;
  int agreed_signal_ = 0;
  std::optional<ModuleOnDevice> on_device_;
  RunState state_{*this};
  CheckpointLoader loader_{*this};
  Culprit culprit_;
  std::string stray_step_;
  size_t closed_parts_ = 0;
  bool attached_ = false;
  std::set<std::string> progress_bar_names_;
  std::set<std::string> refused_names_;
};

}  // namespace fulmen::detail
