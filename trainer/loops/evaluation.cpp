#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/loops/evaluation.h>

namespace fulmen::detail {
namespace {

template <class Function>
struct Named {
  std::string_view name;
  Function function;
};

// Validation and test differ only in the names of their hooks.
struct EvaluationHooks {
  using Plain = Named<void (Hooks::*)(Context&)>;
  using PerBatch = Named<void (Hooks::*)(Context&, const Batch&, int64_t)>;

  Plain start;
  Plain epoch_start;
  PerBatch batch_start;
  Named<void (Module::*)(const Batch&, int64_t)> step;
  PerBatch batch_end;
  Plain epoch_end;
  Plain end;
};

constexpr EvaluationHooks kValidation = {
    {"on_validation_start", &Hooks::on_validation_start},
    {"on_validation_epoch_start", &Hooks::on_validation_epoch_start},
    {"on_validation_batch_start", &Hooks::on_validation_batch_start},
    {"validation_step", &Module::validation_step},
    {"on_validation_batch_end", &Hooks::on_validation_batch_end},
    {"on_validation_epoch_end", &Hooks::on_validation_epoch_end},
    {"on_validation_end", &Hooks::on_validation_end}};

constexpr EvaluationHooks kTest = {{"on_test_start", &Hooks::on_test_start},
                                   {"on_test_epoch_start", &Hooks::on_test_epoch_start},
                                   {"on_test_batch_start", &Hooks::on_test_batch_start},
                                   {"test_step", &Module::test_step},
                                   {"on_test_batch_end", &Hooks::on_test_batch_end},
                                   {"on_test_epoch_end", &Hooks::on_test_epoch_end},
                                   {"on_test_end", &Hooks::on_test_end}};

// Returns false if, inside a fit, the module has no step for this.
bool evaluate_batch(Run& run, const EvaluationHooks& hooks, const Batch& batch, int64_t index,
                    bool has_samples) {
  run.call(hooks.batch_start.name, hooks.batch_start.function, batch, index);
  bool has_step = true;
  run.watch(run.module(), hooks.step.name, [&] {
    try {
      const ForwardScope scope = run.forward_scope();
      if (has_samples) (run.module().*hooks.step.function)(batch, index);
    } catch (const MissingStep& missing) {
      if (run.stage() != Stage::fit) throw;
      warn(fmt::format("skipping validation: {}", missing.what()));
      has_step = false;
    }
  });
  run.backlog().settle_behind();
  if (index == 0) has_step = !run.group().any(hooks.step.name, !has_step);
  run.call_together(hooks.batch_end.name, hooks.batch_end.function, batch, index);
  return has_step;
}

bool evaluation_pass(Run& run, const EvaluationHooks& hooks, DataLoader& loader, int64_t batches,
                     const PassEvents& events) {
  // What is pending belongs to the outer loop.
  run.agree_and_settle("the start of an evaluation");
  Status& status = run.status();
  LoopMetrics metrics;
  const auto back_to_outer_loop =
      c10::make_scope_exit([&run, &status, outer = std::exchange(status.loop_metrics, &metrics),
                            outer_batches = std::exchange(status.num_batches, batches),
                            in_training = std::exchange(status.in_training, false)] {
        run.backlog().settle_or_drop();
        status.loop_metrics = outer;
        status.num_batches = outer_batches;
        status.in_training = in_training;
      });
  const EvaluationMode mode(run.module());

  run.call_and_settle(hooks.start.name, hooks.start.function);
  run.call_and_settle(hooks.epoch_start.name, hooks.epoch_start.function);
  // Always epoch 0, so that every pass sees the same samples.
  loader.seek(0, 0, batches);
  bool has_step = true;
  for (int64_t index = 0; has_step; ++index) {
    const std::optional<Batch> loaded = run.next_batch(loader);
    if (!loaded) break;
    events.before_batch();
    const Batch batch = without_stand_in(*loaded, loader, index);
    metrics.set_batch(batch.size());
    has_step =
        evaluate_batch(run, hooks, batch, index, LoaderAccess::own_samples_in(loader, index) > 0);
    metrics.set_batch(std::nullopt);
    run.backlog().add(
        [&, step = status.evaluated_batches] { run.write_row(metrics.take_step_row(), step); });
    if (!status.sanity_checking) ++status.evaluated_batches;
  }
  run.agree_and_settle("the end of an evaluation");
  metrics.publish_epoch(status.metrics);
  run.call_and_settle(hooks.epoch_end.name, hooks.epoch_end.function);
  for (const auto& callback : run.callbacks())
    run.watch(*callback, "after_evaluation", [&] { callback->after_evaluation(run); });
  run.write_row(metrics.publish_epoch(status.metrics), run.row_step());

  status.loop_metrics = nullptr;
  events.before_end();
  run.call_and_settle(hooks.end.name, hooks.end.function);
  return has_step;
}

}  // namespace

EvaluationMode::EvaluationMode(torch::nn::Module& module) {
  remember(module);
  module.eval();
}

void EvaluationMode::remember(torch::nn::Module& module) {
  modes_.emplace_back(&module, module.is_training());
  for (const auto& child : module.children()) remember(*child);
}

EvaluationMode::~EvaluationMode() {
  // Parents come first, since `train` also sets their children.
  for (const auto& [module, was_training] : modes_) {
    if (module->is_training() != was_training) module->train(was_training);
  }
}

bool validate_in_fit(Run& run, DataLoader& loader, int64_t batches, const PassEvents& events) {
  return evaluation_pass(run, kValidation, loader, batches, events);
}

EvaluationSource prepare_evaluation(Run& run, std::optional<DataLoader> loader,
                                    const std::string& split, const BatchCount& limit) {
  if (!loader) {
    throw OptionError(
        "data",
        fmt::format(
            "has nothing for '{0}'. Set that option of the data, or override {0}_dataloader.",
            split));
  }
  // Predictions need not have a row for each sample, so there the ranks take whole batches in turn.
  const DataLoader own = run.shared_out(*loader);
  if (run.stage() != Stage::predict) loader = own;
  const int64_t batches = limited_batches(limit, loader->size(), "limit_" + split + "_batches");
  run.stepper().equalize_ranks();
  run.open_output();
  return {*loader, batches};
}

void evaluate(Run& run) {
  const bool is_test = run.stage() == Stage::test;
  const TrainerOptions& options = run.options();
  EvaluationSource source = is_test ? prepare_evaluation(run, run.data().test_dataloader(), "test",
                                                         options.limit_test_batches)
                                    : prepare_evaluation(run, run.data().val_dataloader(), "val",
                                                         options.limit_val_batches);
  if (source.batches > 0) {
    evaluation_pass(run, is_test ? kTest : kValidation, source.loader, source.batches, {});
  }
}

}  // namespace fulmen::detail
