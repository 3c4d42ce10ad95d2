#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/backend/algorithms.h>
#include <fulmen/backend/device/gpu.h>
#include <fulmen/core/config_facts.h>
#include <fulmen/core/console.h>
#include <fulmen/core/file_backed.h>
#include <fulmen/core/files.h>
#include <fulmen/core/random.h>
#include <fulmen/core/text.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/data/built_in_data.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/loops/unused_options.h>
#include <fulmen/trainer/run/run.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

// Data that is split at random in `setup` must be split alike, even in a program that sets no seed.
void share_random_state(Group& group, c10::Device device) {
  if (!group.is_job()) return;
  const std::string own =
      group.rank() == 0 ? MessageWriter().state(random_state(device)).bytes() : "";
  const std::vector<std::string> all = group.exchange("the start of a run", own);
  restore_random_state(MessageReader(all.front()).state(), device);
}

Module& unless_in_use(Module& module, const Context* context) {
  if (context == nullptr) return module;
  throw Error("a Trainer was called on a module that is in the middle of another Trainer call.");
}

}  // namespace

Run::Run(TrainerParts& parts, Module& users_module, DataModule& data_module, Stage which,
         RunOptions given)
    : trainer(parts),
      module(unless_in_use(users_module, users_module.context_)),
      data(data_module),
      stage(which),
      run_options(std::move(given)) {
  if (trainer.is_an_experiments && !run_options.config_facts) {
    throw Error(
        "this call would go without the config's optimizer, schedule, checkpoint and seed. Pass "
        "experiment.run_options() to the Trainer, or call the Experiment's own function.");
  }
  if (!run_options.generator) forked_.emplace();
  trainer.output.begin(stage, run_options.config, settings);
  clean_up_.emplace_back([this] { model.masters().frozen().release(); });
  clean_up_.emplace_back(
      [this] { hooks.invoke(data, "teardown", [this] { data.teardown(stage); }); });
  for (const Dispatcher::Listener& listener : hooks.all_listeners()) {
    clean_up_.emplace_back([this, &owner = *listener.hooks] {
      hooks.invoke(owner, kTeardown.name, [&] { owner.teardown(context, stage); });
    });
  }
  clean_up_.emplace_back([this] {
    if (checkpointer.is_sound()) sync.flush("teardown");
    trainer.output.flush();
  });
  // A fit can learn from one validation for the next. Any other call has only this one.
  precision.diagnosis().watches_evaluation = stage != Stage::fit;
  precision.use_fast_kernels(options.fast_kernels);
  precision.extend_forward([this](ForwardScope& scope) {
    if (sync_batch_norm) sync_batch_norm->enter(scope);
    for (const auto& callback : trainer.callbacks) callback->enter_forward(scope);
  });
  module.context_ = &context;
}

Run::~Run() {
  if (stage == Stage::fit) {
    trainer.last_fit = {.epoch = progress.epoch, .global_step = progress.global_step};
    trainer.last_fit_folder = trainer.output.existing_folder();
  }
  module.context_ = nullptr;
  trainer.output.end();
  report_profile();
}

ForwardScope Run::enter() {
  if (device.is_cuda()) use_gpu(device);
  ForwardScope scope(device);
  scope.enter<OwnGenerator>(forked_ ? forked_->get() : run_options.generator.value());
  scope.enter<Assignment<Backlog*>>(Backlog::current, &backlog);
  if (run_options.config_facts)
    scope.enter<Assignment<const ConfigFacts*>>(config_facts(), run_options.config_facts.get());
  return scope;
}

void Run::within(const std::function<void()>& code) {
  const auto algorithms =
      choose_algorithms(options.benchmark, options.deterministic != Determinism::off,
                        options.deterministic == Determinism::warn);
  const ForwardScope scope = enter();
  group.set_armed(true);
  const auto disarm = c10::make_scope_exit([this] { group.set_armed(false); });
  std::optional<torch::autograd::DetectAnomalyGuard> anomaly_detection;
  if (options.detect_anomaly) anomaly_detection.emplace();
  // Fitting from inside a NoGradGuard would otherwise fail at the first backward pass.
  const c10::AutoGradMode with_grad(true);
  try {
    code();
  } catch (const std::exception& error) {
    const std::string source = source_of_failed_batch();
    wind_down_after(error);
    // A launcher takes the first rank that leaves as its cue to end the others.
    if (dynamic_cast<const Interrupted*>(&error) != nullptr) trainer.output.share_whether_used();
    if (source.empty()) throw;
    // A model can tell that a batch does not fit it, but not where the batch came from.
    const std::string origin = fmt::format(" The data is from {}.", source);
    if (const auto* misfit = dynamic_cast<const OptionError*>(&error))
      throw OptionError(misfit->option(), misfit->problem() + origin);
    if (typeid(error) == typeid(InputError)) throw InputError(error.what() + origin);
    throw;
  } catch (...) {
    wind_down_after(Error("something that is not a std::exception was thrown."));
    throw;
  }
}

void Run::set_up() {
  if (options.profiler) profiler_.emplace();
  if (options.profiler == "trace" && group.rank() == 0) profiler_->keep_trace();
  trainer.output.share_folder();
  share_random_state(group, device);
  if (stage == Stage::fit) check_evaluation_mode(module);
  hooks.invoke(data, "setup", [&] { data.setup(stage); });
  show_data_to_module();
  hooks.call(kSetup, stage);
  settle_weights();
  lock_root();
  loader.read(trainer.last_fit_folder);
  // After `setup`, in which a module may still build layers.
  on_device.emplace(module, device);
  model.attach(module);
  precision.convert_module();
  hooks.allow_mixed_types(model.masters().narrow_type());
  // A cast breaks up the block of weights that cuDNN wants of a recurrent layer, and this mends it.
  if (device.is_cuda() && model.masters().settings().weights) module.to(device);
  loader.load_weights(model.masters(), precision);
  if (!options.save_frozen_weights) frozen.note_start(context.weights());
  loader.restore(progress, *trainer.precision);
}

Readers Run::prepare_evaluation() {
  std::string split = "val";
  ReaderOptions reading{options.limit_val_batches};
  std::vector<DataLoader> loaders;
  if (stage == Stage::predict) {
    split = "predict";
    // Predictions need not have a row for each sample, so the ranks take whole batches in turn.
    reading = {.limit = options.limit_predict_batches, .whole_batches = true};
    if (const auto only = data.predict_dataloader()) loaders.push_back(*only);
  } else if (stage == Stage::test) {
    split = "test";
    reading = {options.limit_test_batches};
    loaders = data.test_dataloaders();
  } else {
    loaders = data.val_dataloaders();
  }
  if (loaders.empty()) {
    throw OptionError(
        "data",
        fmt::format(
            "has nothing for '{0}'. Set that option of the data, or override {0}_dataloader.",
            split));
  }
  reading.limit_name = "limit_" + split + "_batches";
  Readers all = readers.make_all(loaders, reading);
  strategy.setup();
  open_output();
  return all;
}

void Run::show_data_to_module() {
  // What such data says may come from the checkpoint, as when the training files are gone.
  if (overrides(data, DataModule(), &DataModule::data_info) ||
      dynamic_cast<const BuiltInData*>(&data) != nullptr) {
    lock_root();
    loader.restore_data(trainer.last_fit_folder);
  }
  DataInfo info;
  hooks.invoke(data, "data_info", [&] { info = data.data_info(); });
  hooks.invoke(module, "configure_for_data", [&] { module.configure_for_data(info); });
  log.classes = std::move(info.classes);
}

void Run::settle_weights() {
  const auto* known = dynamic_cast<const HasAutocastWeights*>(&module);
  FrozenCasts& casts = model.masters().frozen();
  if (known != nullptr && options.precision == "bf16-mixed" && options.plugins.empty() &&
      options.amp.keep_fp32.empty() && options.fast_kernels)
    casts.choose(known->autocast_weights());
  for (const at::Tensor& weight : module.parameters()) {
    if (!casts.has_chosen(weight)) bring_into_memory(weight);
  }
}

void Run::tear_down() {
  while (!clean_up_.empty()) {
    const std::function<void()> action = std::move(clean_up_.front());
    clean_up_.pop_front();
    action();
  }
  if (checkpointer.is_sound()) trainer.output.share_whether_used();
}

void Run::report_profile() {
  if (!profiler_) return;
  if (options.profiler == "simple") print(profiler_->summary());
  if (const auto path = profiler_->finish_trace(); !path.empty())
    note(fmt::format("The trace is in {}; Perfetto or chrome://tracing opens it.", path.string()));
}

void Run::wind_down_after(const std::exception& error) {
  checkpointer.note_failure(error);
  hooks.stop_checking_order();
  if (dynamic_cast<const Interrupted*>(&error) == nullptr) group.report(error);
  if (!errors.function().empty() && dynamic_cast<const InputError*>(&error) == nullptr) {
    const std::string source = source_of_failed_batch();
    note(fmt::format("{} failed at step {} of epoch {}{}.", errors.text(), progress.global_step,
                     progress.epoch, source.empty() ? "" : ", on data from " + source));
  }
  // A second failure must not hide the first, or keep the others from cleaning up.
  const auto attempt = [](const auto& action) {
    try {
      action();
    } catch (const std::exception& second) {
      warn(fmt::format("while winding down: {}", message_of(second)));
    } catch (...) {
      warn("while winding down: something that is not a std::exception was thrown.");
    }
  };
  for (const Dispatcher::Listener& listener : hooks.listeners(kException)) {
    Hooks& owner = *listener.hooks;
    attempt(
        [&] { hooks.invoke(owner, kException.name, [&] { owner.on_exception(context, error); }); });
  }
  while (!clean_up_.empty()) attempt([this] { tear_down(); });
}

void Run::lock_root() {
  if (stage == Stage::fit && options.enable_checkpointing)
    trainer.output.lock_root(/*resumes_last=*/run_options.ckpt_path == "last");
}

void Run::open_output() {
  const bool saves = stage == Stage::fit && options.enable_checkpointing;
  if (saves && group.rank() == 0) create_folder(options.default_root_dir);
  lock_root();
  if (saves || options.logger || !options.loggers.empty()) context.run_dir();
  if (group.rank() != 0) return;
  if (options.profiler == "trace") {
    constexpr const char* kStages[] = {"fit", "validate", "test", "predict"};
    profiler_->write_trace(context.run_dir() /
                           fmt::format("{}-trace.json", kStages[static_cast<size_t>(stage)]));
  }
  if (!saves) return;
  prepare_folder(last_checkpoint_in(context.run_dir()).parent_path());
  for (const std::filesystem::path& earlier : version_folders(options.default_root_dir)) {
    remove_abandoned_files(earlier, /*below=*/false);
    remove_abandoned_files(last_checkpoint_in(earlier).parent_path(), /*below=*/true);
  }
}

}  // namespace fulmen::detail
