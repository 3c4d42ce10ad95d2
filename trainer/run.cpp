#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/core/text.h>
#include <fulmen/core/version_folders.h>
#include <fulmen/device/gpu.h>
#include <fulmen/trainer/checkpoint/checkpoint_search.h>
#include <fulmen/trainer/loops/evaluation.h>
#include <fulmen/trainer/run.h>
#include <fulmen/trainer/unused_options.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <algorithm>
#include <cstdlib>

namespace fulmen::detail {
namespace {

// LibTorch's settings are global, so they are put back when the run ends.
auto choose_algorithms(const TrainerOptions& options) {
  at::Context& torch = at::globalContext();
  auto restore = c10::make_scope_exit([&torch, strict = torch.deterministicAlgorithms(),
                                       warns = torch.deterministicAlgorithmsWarnOnly(),
                                       benchmarks = torch.benchmarkCuDNN()] {
    torch.setDeterministicAlgorithms(strict, warns);
    torch.setBenchmarkCuDNN(benchmarks);
  });
  if (options.benchmark) torch.setBenchmarkCuDNN(*options.benchmark);
  if (options.deterministic == Determinism::off) return restore;
  torch.setDeterministicAlgorithms(true, options.deterministic == Determinism::warn);
  // cuBLAS is deterministic only with a workspace of a fixed size.
  setenv("CUBLAS_WORKSPACE_CONFIG", ":4096:8", /*overwrite=*/0);
  return restore;
}

Kernels kernels_of(const TrainerOptions& options) {
  if (options.update_kernels == "auto") return Kernels::usual;
  return options.update_kernels == "aten" ? Kernels::aten : Kernels::cuda;
}

}  // namespace

Run::Run(Equipment& equipment, Module& module, DataModule& data, Stage stage,
         const RunOptions& options)
    : equipment_(equipment),
      module_(module),
      data_(data),
      stage_(stage),
      run_options_(options),
      backlog_(!equipment.placement.device.is_cpu() ||
               kernels_of(equipment.options) != Kernels::usual) {
  if (module.context_ != nullptr) {
    throw Error("a Trainer was called on a module that is in the middle of another Trainer call.");
  }
  for (const auto& callback : equipment.callbacks) listeners_.push_back(callback.get());
  // Ahead of the callbacks that save, or a checkpoint would miss what the module does in that hook.
  savers_ = std::ranges::count(equipment.callbacks, Callback::Role::checkpoint, &Callback::role);
  listeners_.insert(listeners_.end() - static_cast<ptrdiff_t>(savers_), &module);
  equipment.output.begin(/*is_fit=*/stage == Stage::fit, options.config, state_.settings());
  module.context_ = this;
  if (stage == Stage::fit) return;
  status_.epoch = equipment.last_epoch;
  status_.global_step = equipment.last_global_step;
}

Run::~Run() {
  if (stage_ == Stage::fit) {
    equipment_.last_epoch = status_.epoch;
    equipment_.last_global_step = status_.global_step;
    equipment_.last_fit_folder = equipment_.output.existing_folder();
  }
  if (attached_) stepper().detach();
  module_.context_ = nullptr;
  equipment_.output.end();
}

void Run::execute(const std::function<void()>& loop) {
  const auto algorithms = choose_algorithms(options());
  if (device().is_cuda()) use_gpu(device());
  group().set_armed(true);
  const auto disarm = c10::make_scope_exit([this] { group().set_armed(false); });
  std::optional<torch::autograd::DetectAnomalyGuard> anomaly_detection;
  if (options().detect_anomaly) anomaly_detection.emplace();
  // Fitting from inside a NoGradGuard would otherwise fail at the first backward pass.
  const c10::AutoGradMode with_grad(true);

  if (options().profiler) profiler_.emplace();
  if (options().profiler == "trace" && is_global_zero()) profiler_->keep_trace();
  const auto report = c10::make_scope_exit([this] { report_profile(); });
  try {
    set_up_and_run(loop);
  } catch (const std::exception& error) {
    const std::string source = source_of_failed_batch();
    wind_down_after(error);
    // A launcher takes the first rank that leaves as its cue to end the others.
    if (dynamic_cast<const Interrupted*>(&error) != nullptr) equipment_.output.share_whether_used();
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

void Run::set_up_and_run(const std::function<void()>& loop) {
  equipment_.output.share_folder();
  share_random_state();
  if (stage_ == Stage::fit) warn_of_evaluation_mode(module_);
  blame(data_, "setup", [&] { data_.setup(stage_); });
  call("setup", &Hooks::setup, stage_);
  lock_root();
  loader_.read(equipment_.last_fit_folder);
  // After `setup`, in which a module may still build layers.
  on_device_.emplace(module_, device());
  stepper().attach(module_, {&group(), options().strategy, kernels_of(options())});
  attached_ = true;
  // A cast breaks up the block of weights that cuDNN wants of a recurrent layer, and this mends it.
  if (device().is_cuda() && stepper().settings().cast.weights) module_.to(device());
  loader_.restore();
  loop();
  while (close_next_part()) {
  }
  equipment_.output.share_whether_used();
}

void Run::report_profile() {
  if (!profiler_) return;
  if (options().profiler == "simple") print(profiler_->summary());
  if (const auto path = profiler_->finish_trace(); !path.empty())
    note(fmt::format("The trace is in {}; Perfetto or chrome://tracing opens it.", path.string()));
  profiler_.reset();
}

bool Run::close_next_part() {
  const size_t part = closed_parts_++;
  if (part == 0) {
    blame(data_, "teardown", [&] { data_.teardown(stage_); });
  } else if (part <= listeners_.size()) {
    Hooks& listener = *listeners_[part - 1];
    blame(listener, "teardown", [&] { listener.teardown(*this, stage_); });
  } else if (part == listeners_.size() + 1) {
    if (state_.is_sound()) agree_and_settle("teardown");
    equipment_.output.flush();
  }
  return part <= listeners_.size();
}

std::string Run::source_of_failed_batch() const {
  const bool in_step = culprit_.hook.ends_with("_step") && !culprit_.hook.starts_with("on_");
  return in_step && status_.dataset ? status_.dataset->source() : "";
}

void Run::wind_down_after(const std::exception& error) {
  state_.note_failure(error);
  if (dynamic_cast<const Interrupted*>(&error) == nullptr) group().report(error);
  if (culprit_.owner != nullptr && dynamic_cast<const InputError*>(&error) == nullptr) {
    const std::string source = source_of_failed_batch();
    note(fmt::format("{} failed at step {} of epoch {}{}.", culprit_.text(), global_step(),
                     current_epoch(), source.empty() ? "" : ", on data from " + source));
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
  for (Hooks* listener : listeners_)
    attempt(
        [&] { blame(*listener, "on_exception", [&] { listener->on_exception(*this, error); }); });
  for (bool more = true; more;) attempt([&] { more = close_next_part(); });
}

std::string Run::Culprit::text() const {
  return owner != nullptr ? fmt::format("{}::{}", class_name(*owner), hook)
                          : "a schedule, a logger or another thread";
}

ForwardScope Run::forward_scope() const {
  return {{device().type(), precision().autocast_dtype()},
          OperandCasts(stepper().masters().operand_rules())};
}

Batch Run::prepared(const Batch& batch) const {
  // Targets meet only the float32 loss, and rounding them would change the task.
  const bool keeps_targets = stepper().settings().has_16_bit_weights();
  return transformed(
      uploaded(batch, device()), [&](const std::string& name, const at::Tensor& tensor) {
        return keeps_targets && name == "y" ? tensor : precision().convert_input(tensor);
      });
}

std::optional<Batch> Run::next_batch(DataLoader& loader) {
  status_.dataset = loader.dataset();
  const Span span("waiting for data");
  const std::optional<Batch> batch =
      blame_untimed(*status_.dataset, "load", [&] { return loader.next(); });
  return batch ? std::optional(prepared(*batch)) : std::nullopt;
}

Batch Run::predict(const Batch& batch) {
  const EvaluationMode mode(module_);
  const ForwardScope scope = forward_scope();
  return on_cpu(module_.predict_step(prepared(batch), 0));
}

void Run::lock_root() {
  if (stage_ == Stage::fit && options().enable_checkpointing)
    equipment_.output.lock_root(/*resumes_last=*/run_options_.ckpt_path == "last");
}

void Run::open_output() {
  const bool saves = stage_ == Stage::fit && options().enable_checkpointing;
  if (saves && is_global_zero()) create_folder(options().default_root_dir);
  lock_root();
  if (saves || options().logger || !options().loggers.empty()) run_dir();
  if (!is_global_zero()) return;
  if (options().profiler == "trace") {
    constexpr const char* kStages[] = {"fit", "validate", "test", "predict"};
    profiler_->write_trace(run_dir() /
                           fmt::format("{}-trace.json", kStages[static_cast<size_t>(stage_)]));
  }
  if (!saves) return;
  prepare_folder(last_checkpoint_in(run_dir()).parent_path());
  for (const std::filesystem::path& earlier : version_folders(options().default_root_dir)) {
    remove_abandoned_files(earlier, /*below=*/false);
    remove_abandoned_files(last_checkpoint_in(earlier).parent_path(), /*below=*/true);
  }
}

void Run::catch_up() const {
  if (!is_glancing_) backlog_.settle();
}

const Stepper& Run::settled_stepper() const {
  catch_up();
  return stepper();
}

void Run::glance(const std::function<void()>& look) const {
  is_glancing_ = true;
  const auto stop = c10::make_scope_exit([this] { is_glancing_ = false; });
  look();
}

}  // namespace fulmen::detail
