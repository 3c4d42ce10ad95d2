#include <ATen/ops/cat.h>
#include <ATen/ops/stack.h>
#include <fmt/format.h>
#include <fulmen/backend/device/transfer.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/trainer/checkpoint/checkpoint.h>
#include <fulmen/trainer/manual_module.h>
#include <fulmen/trainer/run/fit.h>
#include <fulmen/trainer/weights.h>

#include <cmath>

namespace fulmen {

void Context::log(const std::string& name, const at::Tensor& value, const LogOptions& options) {
  if (!value.defined() || value.numel() != 1) {
    throw Error(
        fmt::format("log(\"{}\"): the tensor holds {} values. Reduce it to one, as with mean().",
                    name, value.defined() ? value.numel() : 0));
  }
  record(name, 0, value, options);
}

void Context::read_later(const at::Tensor& values, std::function<void(const at::Tensor&)> use) {
  if (!values.defined()) throw Error("read_later was given an undefined tensor.");
  later([copy = detail::Readback(values.to_dense()), use = std::move(use)] { use(copy.wait()); });
}

namespace detail {
namespace {

std::vector<at::Tensor> tensors_of_ranks(const Run& run, std::string_view call,
                                         const at::Tensor& own) {
  if (!own.defined()) throw Error(fmt::format("{} was given an undefined tensor.", call));
  Group& group = run.group;
  if (!group.is_job()) return {own.detach()};
  if (!run.device.is_cpu()) {
    // Tensors of one form go from GPU to GPU, and the host does not wait.
    const bool is_there = own.device() == run.device && own.layout() == at::kStrided;
    const std::string form = is_there ? c10::str(own.dtype(), own.sizes()) : "";
    if (std::ranges::count(group.exchange(call, form), form) == group.size() && is_there)
      return group.all_gather(own).wait().unbind();
  }
  State state;
  state.set_tensor("value", own);
  std::vector<at::Tensor> all;
  for (const std::string& message : group.exchange(call, MessageWriter().state(state).bytes()))
    all.push_back(MessageReader(message).state().tensor("value").to(own.device()));
  return all;
}

void require_setup(const Run& run, std::string_view call) {
  if (run.model.is_attached())
    throw Error(fmt::format("{} works only in the setup hook. Call it there.", call));
}

}  // namespace

void RunContext::set_fit(Fit* fit) {
  finished_fit_ = outline();
  fit_ = fit;
}

RunContext::Outline RunContext::outline() const {
  if (fit_ == nullptr) return finished_fit_;
  return {fit_->validates(), fit_->plan().planned_steps, fit_->plan().train->size().value_or(-1)};
}

Module& RunContext::module() const { return run_.module; }
DataModule& RunContext::data() const { return run_.data; }
const TrainerOptions& RunContext::options() const { return run_.options; }
Stage RunContext::stage() const { return run_.stage; }
c10::Device RunContext::device() const { return run_.device; }
int64_t RunContext::global_rank() const { return run_.group.rank(); }
int64_t RunContext::world_size() const { return run_.group.size(); }

int64_t RunContext::current_epoch() const { return run_.progress.epoch; }
int64_t RunContext::global_step() const { return run_.progress.global_step; }
bool RunContext::is_last_batch() const { return run_.progress.epoch_is_complete; }
bool RunContext::validation_is_due() const { return run_.progress.validation_is_due == true; }
bool RunContext::sanity_checking() const { return run_.evaluation.is_sanity_check(); }
size_t RunContext::dataloader_idx() const { return run_.evaluation.loader_index(); }
bool RunContext::has_validation() const { return outline().has_validation; }
std::optional<int64_t> RunContext::planned_steps() const { return outline().planned_steps; }
int64_t RunContext::num_batches() const {
  return run_.evaluation.num_batches().value_or(outline().train_batches);
}

int64_t RunContext::accumulate_grad_batches() const {
  return fit_ != nullptr ? fit_->plan().window_size(run_.progress.epoch) : 1;
}

Run& RunContext::up_to_date() const {
  if (syncs_) run_.backlog.flush();
  return run_;
}

void RunContext::without_sync(const std::function<void()>& look) const {
  const Assignment no_sync(syncs_, false);
  look();
}

void RunContext::later(std::function<void()> work) {
  run_.backlog.add([work = std::move(work)] {
    const Assignment inside(Backlog::in_users_work, true);
    work();
  });
}

int64_t RunContext::skipped_steps() const { return up_to_date().step.skipped_windows(); }
double RunContext::loss_scale() const { return up_to_date().trainer.precision->loss_scale(); }
size_t RunContext::optimizer_count() const { return run_.model.updates().size(); }

std::string RunContext::optimizer_name(size_t optimizer) const {
  const torch::optim::Optimizer& object = *run_.model.update(optimizer).optimizer;
  return class_name(typeid(object));
}

int64_t RunContext::applied_steps(size_t optimizer) const {
  return up_to_date().model.update(optimizer).applied_steps;
}

std::vector<GroupSettings> RunContext::group_settings(size_t optimizer) const {
  const size_t index = up_to_date().model.update(optimizer).index;
  return fit_->optimization().group_settings(index);
}

double RunContext::gradient_clip_val(size_t optimizer) const {
  const size_t index = run_.model.update(optimizer).index;
  return fit_->optimization().gradient_clip_val(index);
}

void RunContext::hold_learning_rate(size_t optimizer, size_t group, std::optional<double> rate) {
  if (const size_t groups = group_settings(optimizer).size(); group >= groups) {
    throw Error(fmt::format("hold_learning_rate: there is no group {}: optimizer {} has {}.", group,
                            optimizer, groups));
  }
  if (rate && (!std::isfinite(*rate) || *rate < 0))
    throw Error(fmt::format("hold_learning_rate: give a rate of 0 or more, not {}.", *rate));
  std::string holder;
  for (const Dispatcher::Listener& listener : run_.hooks.all_listeners()) {
    const std::type_info* caller = run_.errors.owner();
    if (holder.empty() && caller != nullptr && typeid(*listener.hooks) == *caller)
      holder = listener.hooks->state_key();
  }
  fit_->optimization().hold_rate(optimizer, group, rate, holder);
}

void RunContext::schedule_accumulation(const std::map<int64_t, int64_t>& batches_from_epoch) {
  require_setup(run_, "schedule_accumulation");
  for (const auto& [epoch, batches] : batches_from_epoch) {
    if (epoch >= 0 && batches >= 1) continue;
    throw Error(
        fmt::format("schedule_accumulation: epoch {} has {} batches in a window. Count epochs from "
                    "0, and give each window at least 1.",
                    epoch, batches));
  }
  if (options().accumulate_grad_batches != 1 || !accumulation_.empty()) {
    throw OptionError("trainer.accumulate_grad_batches",
                      "is set twice, once by a callback's schedule. Keep one of the two.");
  }
  accumulation_ = batches_from_epoch;
}

void RunContext::add_group(const std::string& name, std::vector<at::Tensor> parameters) {
  require_setup(run_, "add_group");
  named_groups_.push_back({name, std::move(parameters)});
}

State RunContext::weights() const {
  return precise_weights(run_.module, run_.strategy, run_.checkpointer.is_sound());
}

void RunContext::set_weights(const State& weights) {
  const State own = weights_of(up_to_date().module);
  for (const auto& [name, tensor] : weights.tensors()) {
    if (!own.contains(name) || own.tensor(name).sizes() != tensor.sizes()) {
      throw Error(fmt::format(
          "set_weights: the module has no '{}' of that shape. Use the names of weights().", name));
    }
  }
  for (const auto& [name, tensor] : weights.tensors()) {
    const at::Tensor& target = own.tensor(name);
    run_.model.masters().assign(target, tensor);
    copy_into(target, tensor);
  }
}

bool RunContext::forward_training_data() {
  if (fit_ == nullptr)
    throw Error("forward_training_data works only in a fit, from on_fit_start to on_fit_end.");
  const std::unique_ptr<BatchReader> reader = fit_->plan().train->clone();
  if (!reader || dynamic_cast<ManualModule*>(&run_.module) != nullptr) return false;
  const Assignment no_logs(run_.log.takes_logs, false);
  run_.runner.forward_epoch(*reader, run_.progress.epoch);
  return true;
}

State RunContext::snapshot() {
  State state;
  run_.as_training([&] {
    state = up_to_date().collector.for_evaluation();
    const PrecisionPlugin& plugin = *run_.trainer.precision;
    state.set_part("precision", run_.users.state_of(plugin));
    state.set_text(std::string("precision.") + kPluginKey, plugin.state_key());
  });
  for (const auto& [name, value] : run_.settings) state.set_text("settings." + name, value);
  for (const auto& [name, tensor] : state.tensors())
    state.set_tensor(name, tensor.detach().to(tensor.options().device(at::kCPU),
                                              /*non_blocking=*/false, /*copy=*/true));
  return state;
}

Batch RunContext::predict(const Batch& batch) {
  const EvaluationMode mode(run_.module);
  const ForwardScope scope = run_.precision.enter_forward(run_.device);
  return on_cpu(run_.module.predict_step(run_.runner.prepared(batch), 0));
}

at::Tensor RunContext::all_reduce(const at::Tensor& value, Reduce reduce) {
  const at::Tensor all = at::stack(tensors_of_ranks(run_, "all_reduce", value));
  if (reduce == Reduce::sum) return all.sum(0);
  if (reduce != Reduce::mean) return reduce == Reduce::min ? all.amin(0) : all.amax(0);
  return (all.is_floating_point() || all.is_complex() ? all : all.to(at::kDouble)).mean(0);
}

at::Tensor RunContext::all_gather(const at::Tensor& rows) {
  std::vector<at::Tensor> all = tensors_of_ranks(run_, "all_gather", rows);
  for (at::Tensor& part : all) part = part.dim() == 0 ? part.unsqueeze(0) : part;
  return at::cat(all);
}

void RunContext::record(const std::string& name, double value, const at::Tensor& tensor,
                        const LogOptions& options) {
  run_.log.log(name, value, tensor, options);
}

void RunContext::log(const std::string& name, std::shared_ptr<const Metric> metric,
                     const at::Tensor& preds, const at::Tensor& target, const LogOptions& options) {
  if (!metric || !preds.defined() || !target.defined())
    throw Error(fmt::format("log(\"{}\") was given a null metric or an undefined tensor.", name));
  run_.log.log(name, std::move(metric), preds, target, options);
}

void RunContext::log_row(Metrics row, int64_t step) { run_.log.log_row(std::move(row), step); }

void RunContext::log_histogram(const std::string& name, const at::Tensor& values) {
  run_.log.log_histogram(name, values);
}

const Metrics& RunContext::metrics() const {
  return up_to_date().log.metrics(syncs_ && !run_.backlog.is_working());
}

std::optional<Measurement> RunContext::measurement(const std::string& name) const {
  return metrics().contains(name) ? run_.log.store.find(name) : std::nullopt;
}

Metrics RunContext::progress_bar_metrics() const {
  Metrics shown = metrics();
  std::erase_if(shown,
                [&](const auto& entry) { return !run_.log.is_for_progress_bar(entry.first); });
  return shown;
}

void RunContext::request_stop() { run_.sync.request_stop(); }
const std::filesystem::path& RunContext::run_dir() { return run_.trainer.output.folder(); }

const std::optional<std::filesystem::path>& RunContext::ckpt_path() const {
  return run_.loader.ckpt_path();
}

void RunContext::save_checkpoint(const std::filesystem::path& path, bool weights_only) {
  run_.as_training([&] { run_.boundary.request(path, weights_only); });
}

}  // namespace detail
}  // namespace fulmen
