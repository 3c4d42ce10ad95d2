#include <fmt/format.h>
#include <fulmen/callbacks/checkpoint_name.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/moments.h>
#include <fulmen/callbacks/ranks.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>
#include <fulmen/core/metric_mode.h>
#include <fulmen/core/refusal.h>
#include <fulmen/core/text.h>

#include <algorithm>
#include <cmath>

namespace fulmen {

namespace fs = std::filesystem;

namespace {

// The metrics that describe the module as it is now; any other is NaN.
Metrics current_metrics(const Context& context, const std::set<std::string>& names) {
  Metrics metrics = {{"epoch", static_cast<double>(context.current_epoch())},
                     {"step", static_cast<double>(context.global_step())}};
  for (const std::string& name : names) {
    if (const auto measured = context.measurement(name))
      metrics[name] = measured->is_current ? measured->value : NAN;
  }
  return metrics;
}

bool is_resumed_from(const Context& context, const fs::path& path) {
  std::error_code absent;
  return context.ckpt_path() && fs::equivalent(*context.ckpt_path(), path, absent);
}

}  // namespace

void ModelCheckpointOptions::describe(Schema& schema) {
  schema.field("dirpath", dirpath, "Where to save; by default the run's checkpoints folder");
  schema.field("filename", filename,
               "The name, with metrics in braces, as in {epoch}-{val_loss:.2f}");
  schema.field("monitor", monitor,
               "The logged metric that ranks checkpoints; by default, newest is best");
  schema.field("verbose", verbose, "Report each save");
  schema.field("save_last", save_last, "Keep a last.safetensors in dirpath too")
      .alias("link", "true");
  schema.field("save_top_k", save_top_k, "How many to keep; -1 for all").min(-1);
  schema.field("save_on_exception", save_on_exception, "Save the weights when the run fails");
  schema.field("save_weights_only", save_weights_only, "Leave out what only resuming needs");
  detail::describe_mode(schema, mode);
  schema.field("auto_insert_metric_name", auto_insert_metric_name,
               "Write {epoch} as epoch=3, not as 3");
  schema.field("every_n_train_steps", every_n_train_steps, "Save every this many windows").min(0);
  schema.field("train_time_interval", train_time_interval, "Save this often");
  schema
      .field("every_n_epochs", every_n_epochs,
             "Save every this many epochs; 1 if no interval is set")
      .min(0);
  schema.field("save_on_train_epoch_end", save_on_train_epoch_end,
               "Save after the epoch, not after validation; by default, when those are the same");
  schema.field("enable_version_counter", enable_version_counter,
               "Add -v1, -v2, ... to a name that is taken");
}

ModelCheckpoint::ModelCheckpoint(const Options& options)
    : options_(checked(options, "ModelCheckpoint")),
      mode_(options_.monitor && options_.save_top_k != 0
                ? detail::mode_of(*options_.monitor, options_.mode)
                : options_.mode.value_or("min")),
      metric_names_(detail::metrics_in_name(options_.filename)),
      kept_(options_.save_top_k, !options_.monitor || mode_ == "max") {
  if (options_.monitor) metric_names_.insert(*options_.monitor);
  metric_names_.erase("epoch");
  metric_names_.erase("step");
  if (!options_.every_n_train_steps && !options_.train_time_interval && !options_.every_n_epochs) {
    options_.every_n_epochs = 1;
  }
  const std::array triggers = {options_.every_n_train_steps > 0, options_.every_n_epochs > 0,
                               options_.train_time_interval.has_value()};
  if (std::ranges::count(triggers, true) > 1) {
    throw OptionError(triggers[0] ? "every_n_train_steps" : "every_n_epochs",
                      "excludes the other intervals. Keep one, or list a second ModelCheckpoint.");
  }
  if (!options_.monitor && options_.save_top_k > 1) {
    throw OptionError(
        "save_top_k",
        "needs a metric to rank by. Set 'monitor', to 'step' if you want the newest.");
  }
}

std::optional<fs::path> ModelCheckpoint::best_model_path() const {
  return kept_.best() != nullptr ? std::optional(kept_.best()->path) : std::nullopt;
}

std::optional<double> ModelCheckpoint::best_model_score() const {
  return kept_.best() != nullptr && options_.monitor ? std::optional(kept_.best()->score)
                                                     : std::nullopt;
}

void ModelCheckpoint::setup(Context& context, Stage stage) {
  if (stage != Stage::fit) return;
  if (options_.dirpath && context.options().enable_checkpointing && context.is_global_zero())
    prepare_folder(*options_.dirpath);
  if (!options_.monitor && mode_ == "max") {
    detail::refuse_unless_saved("ModelCheckpoint",
                                "ModelCheckpoint has a mode, but no metric to rank by. Set its "
                                "'monitor', or remove 'mode' to keep the newest file.");
  }
  detail::warn_if_unused(options_.monitor && options_.save_top_k == 0, "ModelCheckpoint's monitor",
                         "while save_top_k is 0");
  last_step_saved_.reset();
  folder_.clear();
  last_path_.clear();
  kept_.clear();
  has_validated_ = is_due_ = false;
}

void ModelCheckpoint::on_fit_start(Context& context) {
  if (!context.options().enable_checkpointing) return;
  folder_ = fs::absolute(options_.dirpath ? *options_.dirpath : context.run_dir() / "checkpoints");
  if (const auto* best = kept_.best(); best != nullptr && options_.monitor && !best->is_intact()) {
    warn(detail::printable(fmt::format(
        "ModelCheckpoint's best file, {}, is not this run's any more: it was moved, replaced or "
        "left behind. Its score of {:.5g} is still the one to beat.",
        best->path.string(), best->score)));
  }
  if (!last_step_saved_) last_step_saved_ = context.global_step();
  last_timed_save_ = std::chrono::steady_clock::now();
}

bool ModelCheckpoint::is_active(const Context& context) const {
  return context.stage() == Stage::fit && !folder_.empty() && !context.sanity_checking();
}

bool ModelCheckpoint::is_epoch_to_save(const Context& context) const {
  const int64_t every = options_.every_n_epochs.value_or(0);
  return every > 0 && (context.current_epoch() + 1) % every == 0;
}

size_t ModelCheckpoint::count_current_metrics(const Context& context) const {
  return std::ranges::count_if(metric_names_, [&](const std::string& name) {
    return context.measurement(name).value_or(Measurement()).is_current;
  });
}

void ModelCheckpoint::note_if_logged_in_training(Context& context, const std::string& monitor) {
  if (!metric_names_.contains(monitor) || has_noted_training_metric_) return;
  // On a GPU, this batch's values arrive when the next has begun.
  std::optional<Measurement> before;
  context.without_sync([&] { before = context.measurement(monitor); });
  context.later([this, &context, monitor, batches = before ? before->batches : -1] {
    const std::optional<Measurement> now = context.measurement(monitor);
    if (!now || (!now->is_current && now->batches == batches)) return;
    has_noted_training_metric_ = true;
    note(
        fmt::format("note: ModelCheckpoint ranks by '{}', which a training batch logs. That is "
                    "mostly measured before the step, while a file holds the weights after it.",
                    monitor));
  });
}

void ModelCheckpoint::on_train_batch_end(Context& context, const Loss& /*loss*/,
                                         const Batch& /*batch*/, int64_t /*index*/) {
  const auto now = std::chrono::steady_clock::now();
  const int64_t every = options_.every_n_train_steps.value_or(0);
  bool has_run_out = every > 0 && context.global_step() % every == 0;
  if (options_.train_time_interval) {
    // Each rank has a clock of its own.
    const bool is_time = now - last_timed_save_ >= *options_.train_time_interval;
    has_run_out = detail::on_any_rank(context, is_time);
  }
  if (options_.monitor) note_if_logged_in_training(context, *options_.monitor);
  const bool more_will_be_logged = context.validation_is_due() || context.is_last_batch();
  if (has_run_out && context.global_step() != last_step_saved_) {
    last_timed_save_ = now;
    trigger(context, more_will_be_logged);
  } else if (is_due_ && options_.monitor && context.measurement(*options_.monitor)) {
    save_if_measured(context, more_will_be_logged);
  }
}

void ModelCheckpoint::on_validation_start(Context& context) {
  had_metrics_before_validation_ = count_current_metrics(context) > 0;
}

void ModelCheckpoint::on_validation_end(Context& context) {
  if (!is_active(context)) return;
  has_validated_ = true;
  const bool at_epoch_end =
      options_.save_on_train_epoch_end.value_or(detail::acts_at_epoch_end(context));
  // Hooks at the epoch's end may change the weights, so a save does not wait for them if the
  // validation has logged all that it needs.
  const bool has_all = !metric_names_.empty() && !had_metrics_before_validation_ &&
                       count_current_metrics(context) == metric_names_.size();
  if (is_epoch_to_save(context) &&
      (!at_epoch_end || (has_all && !options_.save_on_train_epoch_end)))
    trigger(context, /*more_will_be_logged=*/false);
  save_if_measured(context, /*more_will_be_logged=*/detail::acts_at_epoch_end(context));
}

void ModelCheckpoint::on_train_epoch_end(Context& context) {
  if (options_.save_on_train_epoch_end.value_or(detail::acts_at_epoch_end(context)) &&
      is_epoch_to_save(context))
    trigger(context, /*more_will_be_logged=*/false);
  save_if_measured(context, /*more_will_be_logged=*/false);
  check_file_name(context);
}

void ModelCheckpoint::on_train_end(Context& context) {
  if (folder_.empty()) return;
  save_last(context);
  if (kept_.best() != nullptr || options_.save_top_k == 0) return;
  warn(is_due_ ? fmt::format("ModelCheckpoint has kept no file: '{}' has not been measured since a "
                             "save was due.",
                             options_.monitor.value_or(""))
               : "ModelCheckpoint has kept no file: the fit has ended before a save was due.");
}

void ModelCheckpoint::on_fit_end(Context& /*context*/) {
  if (!options_.monitor || !std::isinf(best_model_score().value_or(0))) return;
  throw Error(detail::printable(fmt::format(
      "'{}' was never finite, so no checkpoint is the best. Look for NaN or infinity in the data "
      "that it is measured on.",
      *options_.monitor)));
}

void ModelCheckpoint::on_exception(Context& context, const std::exception& error) {
  if (dynamic_cast<const Interrupted*>(&error) != nullptr && !folder_.empty()) save_last(context);
  if (options_.save_on_exception && is_active(context) && context.global_step() != last_step_saved_)
    context.save_checkpoint(free_path(context, file_name(context), {}), options_.save_weights_only);
}

void ModelCheckpoint::trigger(Context& context, bool more_will_be_logged) {
  const int64_t step = context.global_step();
  if (!is_active(context) || std::exchange(last_step_saved_, step) == step) return;
  is_due_ = true;
  save_if_measured(context, more_will_be_logged);
  // The newest state needs no score.
  if (is_due_) save_last(context);
}

void ModelCheckpoint::save_if_measured(Context& context, bool more_will_be_logged) {
  if (!is_due_ || !is_active(context)) return;
  if (more_will_be_logged && count_current_metrics(context) < metric_names_.size()) return;
  const std::string monitor = options_.monitor.value_or("step");
  if (metric_names_.contains(monitor) && options_.save_top_k != 0) {
    const std::optional<Measurement> measured = context.measurement(monitor);
    if (!measured && (has_validated_ || !context.has_validation()))
      monitored_metric(context.metrics(), monitor, "ModelCheckpoint");
    // To keep every file takes no score.
    if (!measured.value_or(Measurement()).is_current && options_.save_top_k > 0) return;
  }
  is_due_ = false;
  last_step_saved_ = context.global_step();
  const Metrics metrics = current_metrics(context, metric_names_);
  const double score = metrics.contains(monitor) ? metrics.at(monitor) : NAN;
  if (kept_.admits(score)) keep(context, score);
  save_last(context);
}

void ModelCheckpoint::keep(Context& context, double score) {
  std::vector<fs::path> dropped;
  // Never the file that the run was given, nor one in the folder of the run that this one resumes.
  for (const auto& old : kept_.make_room()) {
    const fs::path inside = old.path.lexically_relative(folder_);
    if (!inside.empty() && *inside.begin() != ".." && !is_resumed_from(context, old.path) &&
        old.is_intact())
      dropped.push_back(old.path);
  }
  const fs::path path =
      free_path(context, file_name(context), dropped.empty() ? "" : dropped.back());
  kept_.add(path, score);
  context.save_checkpoint(path, options_.save_weights_only);
  if (context.is_global_zero()) kept_.note_checksum(path);
  if (options_.verbose) note(fmt::format("ModelCheckpoint: saved {}", path.string()));
  // Only now that the new one is safe.
  for (const fs::path& old : dropped) {
    if (context.is_global_zero() && !kept_.contains(old)) fs::remove(old);
  }
}

void ModelCheckpoint::save_last(Context& context) {
  // The run's own folder has one already.
  if (!options_.save_last || !options_.dirpath) return;
  // A file that is there already is another run's, unless this run goes on from that one.
  if (const fs::path usual = folder_ / "last.safetensors";
      last_path_.parent_path() != usual.parent_path()) {
    last_path_ = free_path(context, "last", is_resumed_from(context, usual) ? usual : "");
    if (last_path_ != usual)
      warn(detail::printable(fmt::format("{} is another run's, so this one writes {}.",
                                         usual.string(), last_path_.filename().string())));
  }
  context.save_checkpoint(last_path_, options_.save_weights_only);
}

void ModelCheckpoint::check_file_name(const Context& context) const {
  if (!is_active(context) || (context.has_validation() && !has_validated_)) return;
  for (const std::string& name : metric_names_) {
    if (name == options_.monitor || context.measurement(name)) continue;
    std::vector<std::string> logged;
    for (const auto& entry : context.metrics()) logged.push_back(entry.first);
    detail::refuse_unless_saved(
        options_.filename,
        fmt::format("ModelCheckpoint's filename has '{}', which has not been logged. {}", name,
                    detail::suggest(name, logged)));
  }
}

std::string ModelCheckpoint::file_name(const Context& context) const {
  Metrics metrics = current_metrics(context, metric_names_);
  // For one that is yet to be logged, a 0 would pass for a score.
  for (const std::string& name : metric_names_) metrics.emplace(name, NAN);
  const std::string name =
      detail::checkpoint_name(options_.filename, metrics, options_.auto_insert_metric_name);
  // That file is written over with the newest state.
  return name == "last" && (options_.save_last || !options_.dirpath) ? "last-v1" : name;
}

fs::path ModelCheckpoint::free_path(const Context& context, const std::string& name,
                                    const fs::path& replaced) {
  fs::path path = folder_ / (name + ".safetensors");
  // A run that keeps every file under one name does not try all of its versions again.
  int version = options_.save_top_k < 0 && last_version_.first == name ? last_version_.second : 0;
  while (path != replaced && fs::exists(path) &&
         (options_.enable_version_counter || is_resumed_from(context, path)))
    path = folder_ / fmt::format("{}-v{}.safetensors", name, ++version);
  last_version_ = {name, version};
  return path;
}

State ModelCheckpoint::state_dict() const {
  State state;
  state.set_text("ranked_by", options_.monitor.value_or("") + " " + mode_);
  state.set_text("identity",
                 fmt::format("{} {} {} {} {} {}", state.text("ranked_by"), options_.filename,
                             options_.save_top_k, options_.every_n_train_steps.value_or(0),
                             options_.every_n_epochs.value_or(0),
                             options_.train_time_interval.value_or(Duration()).count()));
  if (last_step_saved_) state.set_integer("last_step_saved", *last_step_saved_);
  state.set_integer("has_validated", has_validated_ ? 1 : 0);
  state.set_integer("waiting_for_validation", is_due_ ? 1 : 0);
  state.set_part("kept", kept_.state_dict());
  state.set_text("last.path", last_path_.string());
  return state;
}

void ModelCheckpoint::load_state_dict(const State& state) {
  // It has a checksum only if a move has left it behind.
  if (options_.dirpath && !state.text("last.path").empty() && !state.contains("last.checksum"))
    last_path_ = fs::absolute(*options_.dirpath) / state.text("last.path");
  if (!detail::watches_the_same("ModelCheckpoint", state.text("ranked_by"),
                                options_.monitor.value_or("") + " " + mode_))
    return;
  if (state.contains("last_step_saved")) last_step_saved_ = state.integer("last_step_saved");
  has_validated_ = state.integer("has_validated") != 0;
  is_due_ = state.integer("waiting_for_validation") != 0;
  kept_.load_state_dict(state.part("kept"));
}

}  // namespace fulmen
