#include <ATen/Context.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/safetensors.h>
#include <fulmen/core/text.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/trainer/checkpoint.h>
#include <fulmen/trainer/evaluation.h>
#include <fulmen/trainer/run.h>
#include <torch/csrc/autograd/anomaly_mode.h>

#include <algorithm>

namespace fulmen {

void Context::log(const std::string& name, const at::Tensor& value, const LogOptions& options) {
  if (!value.defined() || value.numel() != 1) {
    throw Error(
        fmt::format("log(\"{}\"): the tensor holds {} values. Reduce it to one, as with mean().",
                    name, value.defined() ? value.numel() : 0));
  }
  record(name, value.item<double>(), options);
}

namespace detail {
namespace {

constexpr std::string_view kTrainersColumns[] = {"step",      "epoch",      "lr",
                                                 "grad_norm", "loss_scale", "step_skipped"};

// LibTorch's setting is global, so it is put back when the run ends.
auto set_determinism(Determinism wanted) {
  at::Context& torch = at::globalContext();
  auto restore = c10::make_scope_exit([&torch, strict = torch.deterministicAlgorithms(),
                                       warns = torch.deterministicAlgorithmsWarnOnly()] {
    torch.setDeterministicAlgorithms(strict, warns);
  });
  if (wanted != Determinism::allow)
    torch.setDeterministicAlgorithms(true, wanted == Determinism::warn);
  return restore;
}

}  // namespace

Run::Run(Equipment& equipment, Module& module, DataModule& data, Stage stage,
         const RunOptions& options)
    : equipment_(equipment), module_(module), data_(data), stage_(stage), run_options_(options) {
  if (module.context_ != nullptr) {
    throw Error("a Trainer was called on a module that is in the middle of another Trainer call.");
  }
  for (const auto& callback : equipment.callbacks) listeners_.push_back(callback.get());
  listeners_.push_back(&module);
  equipment.output.begin(/*new_folder=*/stage == Stage::fit, options.config);
  module.context_ = this;
  if (stage == Stage::fit) return;
  status_.epoch = equipment.last_epoch;
  status_.global_step = equipment.last_global_step;
}

Run::~Run() {
  if (stage_ == Stage::fit) {
    equipment_.last_epoch = status_.epoch;
    equipment_.last_global_step = status_.global_step;
  }
  if (attached_) stepper().detach();
  module_.context_ = nullptr;
}

void Run::execute(const std::function<void()>& loop) {
  const auto determinism = set_determinism(options().deterministic);
  std::optional<torch::autograd::DetectAnomalyGuard> anomaly_detection;
  if (options().detect_anomaly) anomaly_detection.emplace();
  // Fitting from inside a NoGradGuard would otherwise fail at the first backward pass.
  const c10::AutoGradMode with_grad(true);

  data_.setup(stage_);
  try {
    call("setup", &Hooks::setup, stage_);
    // After `setup`, in which a module may still build layers.
    stepper().attach(module_);
    attached_ = true;
    loop();
  } catch (const std::exception& error) {
    wind_down_after(error);
    throw;
  }
  data_.teardown(stage_);
  call("teardown", &Hooks::teardown, stage_);
  equipment_.output.flush();
}

void Run::wind_down_after(const std::exception& error) {
  if (culprit_.owner != nullptr && dynamic_cast<const InputError*>(&error) == nullptr) {
    note(fmt::format("{} failed at step {} of epoch {}.", culprit_.text(), global_step(),
                     current_epoch()));
  }
  // A second failure must not hide the first, or keep the others from cleaning up.
  const auto attempt = [](const auto& action) {
    try {
      action();
    } catch (const std::exception& second) {
      warn(fmt::format("while winding down: {}", message_of(second)));
    }
  };
  for (Hooks* listener : listeners_) attempt([&] { listener->on_exception(*this, error); });
  attempt([&] { data_.teardown(stage_); });
  for (Hooks* listener : listeners_) attempt([&] { listener->teardown(*this, stage_); });
  attempt([&] { equipment_.output.flush(); });
}

std::string Run::Culprit::text() const {
  return fmt::format("{}::{}", class_name(typeid(*owner)), hook);
}

void Run::before_optimizer_step(Gradients& gradients) {
  call("on_before_optimizer_step", &Hooks::on_before_optimizer_step, gradients);
  if (gradients.step_is_skipped()) return;
  watch(module_, "configure_gradient_clipping",
        [&] { module_.configure_gradient_clipping(*this, gradients); });
}

void Run::backward(const Loss& loss, const std::function<void()>& pass) {
  call("on_before_backward", &Hooks::on_before_backward, loss);
  pass();
  bool fully_sealed = false;
  for (Hooks* listener : listeners_) {
    if (!listener->overrides_after_backward_) continue;
    if (!std::exchange(fully_sealed, true)) stepper().seal(Seal::Depth::full);
    watch(*listener, "on_after_backward", [&] { listener->on_after_backward(*this); });
  }
  if (fully_sealed) stepper().seal(Seal::Depth::sampled);
}

void Run::refuse_altered_gradients() {
  const std::string* parameter = stepper().altered_gradient();
  if (parameter == nullptr) return;
  throw Error(fmt::format(
      "{} altered the gradient of '{}' while it was multiplied by the loss scale ({:g}). Clip or "
      "change gradients in on_before_optimizer_step, where they are true.",
      culprit_.text(), *parameter, loss_scale()));
}

ForwardScope Run::forward_scope() const {
  return {{c10::kCPU, precision().autocast_dtype()},
          Float32Losses(stepper().settings().has_16_bit_weights())};
}

Batch Run::converted(const Batch& batch) const {
  Batch result;
  // Targets meet only the float32 loss, and rounding them would change the task.
  const bool keeps_targets = stepper().settings().has_16_bit_weights();
  for (const auto& [name, tensor] : batch) {
    result.set(name, keeps_targets && name == "y" ? tensor : precision().convert_input(tensor));
  }
  return result;
}

Batch Run::predict(const Batch& batch) {
  const EvaluationMode mode(module_);
  const ForwardScope scope = forward_scope();
  return module_.predict_step(converted(batch), 0);
}

void Run::record(const std::string& name, double value, const LogOptions& options) {
  if (std::ranges::count(kTrainersColumns, name) > 0) {
    if (refused_names_.insert(name).second) {
      warn(fmt::format("log(\"{}\") is dropped: the trainer writes that column. Use another name.",
                       name));
    }
    return;
  }
  if (options.prog_bar) progress_bar_names_.insert(name);
  if (status_.loop_metrics != nullptr) {
    status_.loop_metrics->record(name, value, options, status_.in_training, status_.latest);
    return;
  }
  status_.latest[name] = value;
  if (options.logger) write_row({{name, value}}, row_step());
}

Metrics Run::progress_bar_metrics() const {
  Metrics shown = status_.latest;
  std::erase_if(shown,
                [&](const auto& entry) { return !progress_bar_names_.contains(entry.first); });
  return shown;
}

void Run::open_output() {
  const bool saves = stage_ == Stage::fit && options().enable_checkpointing;
  if (saves || options().logger || !options().loggers.empty()) run_dir();
}

void Run::write_row(Metrics row, int64_t step) {
  if (row.empty() || status_.sanity_checking) return;
  row["epoch"] = static_cast<double>(status_.epoch);
  equipment_.output.write_row(row, step);
}

int64_t Run::row_step() const {
  return stepper().window_is_open() ? status_.global_step
                                    : std::max<int64_t>(status_.global_step - 1, 0);
}

size_t Run::optimizer_count() const {
  return status_.optimization != nullptr ? status_.optimization->size() : 0;
}

std::string Run::optimizer_name(size_t optimizer) const {
  const torch::optim::Optimizer& object = *stepper().slot(optimizer).optimizer;
  return class_name(typeid(object));
}

int64_t Run::applied_steps(size_t optimizer) const {
  return stepper().slot(optimizer).applied_steps;
}

std::vector<GroupSettings> Run::group_settings(size_t optimizer) const {
  return detail::group_settings(*stepper().slot(optimizer).optimizer);
}

double Run::gradient_clip_val(size_t optimizer) const {
  const std::optional<double> own =
      status_.optimization->gradient_clip_val(stepper().slot(optimizer).index);
  return own.value_or(options().gradient_clip_val.value_or(0));
}

std::vector<std::pair<std::string, Stateful*>> Run::stateful_parts() const {
  std::vector<std::pair<std::string, Stateful*>> parts = {{"module", &module_}, {"data", &data_}};
  if (stage_ != Stage::fit) return parts;
  std::map<std::string, int> seen;
  for (const auto& callback : callbacks()) {
    const Callback& object = *callback;
    const std::string name = class_name(typeid(object));
    parts.emplace_back(fmt::format("callbacks.{}.{}", name, seen[name]++), callback.get());
  }
  return parts;
}

void Run::save_checkpoint(const std::filesystem::path& path, bool weights_only) {
  State state;
  if (!weights_only) {
    if (status_.fit_state != nullptr) state = status_.fit_state->state_dict();
    for (const auto& [name, part] : stateful_parts()) state.set_part(name, part->state_dict());
  }
  const State weights = weights_of(module_);
  for (const auto& [name, tensor] : weights.tensors())
    state.set_tensor("model." + name, stepper().masters().precise(tensor));
  if (!run_options_.config.empty()) state.set_text("config", run_options_.config);
  write_checkpoint(path, std::move(state));
  status_.checkpoint_written = true;
}

void Run::restore_listeners(const State& checkpoint) {
  for (const auto& [name, part] : stateful_parts()) {
    if (const State own = checkpoint.part(name); !own.empty()) part->load_state_dict(own);
  }
}

std::optional<State> Run::load_start() {
  if (!run_options_.ckpt_path && !run_options_.weights_path) return std::nullopt;
  std::vector<at::Tensor> tensors = module_.parameters();
  for (const at::Tensor& buffer : module_.buffers()) tensors.push_back(buffer);
  const Float32View into_the_masters(stepper().masters(), tensors);
  if (run_options_.ckpt_path) {
    const auto& root = options().default_root_dir;
    if (const auto path = resolve_checkpoint(*run_options_.ckpt_path, root)) {
      State checkpoint = read_checkpoint(*path);
      if (stage_ == Stage::fit && checkpoint.part("progress").empty()) {
        throw InputError(
            fmt::format("{}: holds no training state to resume from. Pass it as weights_path.",
                        path->string()));
      }
      load_weights(module_, checkpoint, *path);
      note(fmt::format("Loaded {}", path->string()));
      return checkpoint;
    }
    if (stage_ != Stage::fit) {
      throw OptionError(
          "ckpt_path",
          fmt::format("is 'last', but {} holds no checkpoint. Fit first, or name a file.",
                      root.string()));
    }
    note(fmt::format("There is no checkpoint under {} yet, so the run starts afresh.",
                     root.string()));
  }
  if (const auto& path = run_options_.weights_path)
    load_weights(module_, read_safetensors(*path), *path);
  return std::nullopt;
}

}  // namespace detail
}  // namespace fulmen
