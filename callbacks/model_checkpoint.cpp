#include <fmt/format.h>
#include <fulmen/callbacks/checkpoint_name.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/callbacks/moments.h>
#include <fulmen/callbacks/ranks.h>
#include <fulmen/core/console.h>
#include <fulmen/core/error.h>
#include <fulmen/core/files.h>

#include <algorithm>
#include <cmath>

namespace fulmen {

namespace fs = std::filesystem;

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
  schema.field("mode", mode, "Whether lower or higher is better").one_of({"min", "max"});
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
    : options_(checked(options, "ModelCheckpoint")) {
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
    throw OptionError("save_top_k",
                      "needs a metric to rank by. Set 'monitor', to 'step' with mode 'max' if you "
                      "want the newest.");
  }
  detail::checkpoint_name(options_.filename, {}, /*with_metric_names=*/false);
}

std::optional<fs::path> ModelCheckpoint::best_model_path() const {
  return kept_.empty() ? std::nullopt : std::optional(kept_.front().path);
}

std::optional<double> ModelCheckpoint::best_model_score() const {
  return kept_.empty() || !options_.monitor ? std::nullopt : std::optional(kept_.front().score);
}

void ModelCheckpoint::setup(Context& context, Stage stage) {
  if (stage != Stage::fit) return;
  if (options_.dirpath && context.options().enable_checkpointing && context.is_global_zero())
    prepare_folder(*options_.dirpath);
  last_step_saved_.reset();
  folder_.clear();
  kept_.clear();
  has_validated_ = waiting_for_validation_ = false;
}

void ModelCheckpoint::on_fit_start(Context& context) {
  if (!context.options().enable_checkpointing) return;
  folder_ = fs::absolute(options_.dirpath ? *options_.dirpath : context.run_dir() / "checkpoints");
  if (!last_step_saved_) last_step_saved_ = context.global_step();
  last_timed_save_ = std::chrono::steady_clock::now();
}

bool ModelCheckpoint::is_active(const Context& context) const {
  return context.stage() == Stage::fit && !folder_.empty() && !context.sanity_checking() &&
         context.global_step() != last_step_saved_;
}

bool ModelCheckpoint::saves_at_epoch_end(const Context& context) const {
  return options_.save_on_train_epoch_end.value_or(detail::acts_at_epoch_end(context));
}

bool ModelCheckpoint::is_epoch_to_save(const Context& context) const {
  const int64_t every = options_.every_n_epochs.value_or(0);
  return every > 0 && (context.current_epoch() + 1) % every == 0;
}

namespace {

Metrics with_position(const Context& context) {
  Metrics metrics = context.metrics();
  metrics["epoch"] = static_cast<double>(context.current_epoch());
  metrics["step"] = static_cast<double>(context.global_step());
  return metrics;
}

}  // namespace

void ModelCheckpoint::on_train_batch_end(Context& context, const Loss& /*loss*/,
                                         const Batch& /*batch*/, int64_t /*index*/) {
  const auto now = std::chrono::steady_clock::now();
  const int64_t every = options_.every_n_train_steps.value_or(0);
  bool due = every > 0 && context.global_step() % every == 0;
  if (options_.train_time_interval) {
    // Each rank has a clock of its own.
    const bool is_time = now - last_timed_save_ >= *options_.train_time_interval;
    due = detail::on_any_rank(context, is_time);
  }
  if (!due || !is_active(context)) return;
  last_timed_save_ = now;
  // A validation metric belongs to the weights that it was measured on, so wait for the next one.
  const bool validation_metric = options_.monitor && context.has_validation() &&
                                 !with_position(context).contains(*options_.monitor);
  waiting_for_validation_ = waiting_for_validation_ || validation_metric;
  if (!waiting_for_validation_) save(context);
}

void ModelCheckpoint::on_validation_end(Context& context) {
  if (context.stage() != Stage::fit || context.sanity_checking()) return;
  has_validated_ = true;
  const bool waited = std::exchange(waiting_for_validation_, false);
  if (is_active(context) &&
      (waited || (!saves_at_epoch_end(context) && is_epoch_to_save(context)))) {
    save(context);
  }
}

void ModelCheckpoint::on_train_epoch_end(Context& context) {
  if (is_active(context) && saves_at_epoch_end(context) && is_epoch_to_save(context)) save(context);
}

void ModelCheckpoint::on_train_end(Context& context) {
  if (!folder_.empty()) save_last(context);
}

void ModelCheckpoint::on_exception(Context& context, const std::exception& error) {
  if (dynamic_cast<const Interrupted*>(&error) != nullptr && !folder_.empty()) save_last(context);
  if (options_.save_on_exception && is_active(context))
    context.save_checkpoint(free_path(context, {}), options_.save_weights_only);
}

void ModelCheckpoint::save(Context& context) {
  last_step_saved_ = context.global_step();
  const Metrics metrics = with_position(context);
  const std::string monitor = options_.monitor.value_or("step");
  if (!metrics.contains(monitor) && context.has_validation() && !has_validated_) {
    warn(fmt::format("ModelCheckpoint saves nothing yet: '{}' has not been logged.", monitor));
  } else if (options_.save_top_k != 0) {
    keep_if_good(context, monitored_metric(metrics, monitor, "ModelCheckpoint"));
  }
  save_last(context);
}

void ModelCheckpoint::keep_if_good(Context& context, double score) {
  const double sign = options_.monitor && options_.mode == "min" ? -1 : 1;
  if (std::isnan(score)) score = -sign * std::numeric_limits<double>::infinity();
  const auto rank = std::ranges::count_if(
      kept_, [&](const Kept& kept) { return sign * kept.score >= sign * score; });
  const bool limited = options_.save_top_k > 0;
  if (limited && rank >= options_.save_top_k) return;

  // A fit that max_steps cuts short may offer the last validation's score again, for other weights.
  const bool stale = context.planned_steps() == context.global_step() &&
                     std::ranges::count(kept_, score, &Kept::score) > 0;
  if (limited && stale) return;

  std::vector<fs::path> dropped;
  for (; limited && std::ssize(kept_) >= options_.save_top_k; kept_.pop_back())
    dropped.push_back(kept_.back().path);
  const fs::path path = free_path(context, dropped.empty() ? "" : dropped.back());
  kept_.insert(kept_.begin() + rank, {path, score});
  context.save_checkpoint(path, options_.save_weights_only);
  if (options_.verbose) note(fmt::format("ModelCheckpoint: saved {}", path.string()));

  if (!context.is_global_zero()) return;
  // Only now that the new one is safe, and never out of the folder of the run that this resumes.
  for (const fs::path& old : dropped) {
    const bool still_kept = std::ranges::count(kept_, old, &Kept::path) > 0;
    const fs::path inside = old.lexically_relative(folder_);
    if (!still_kept && !inside.empty() && *inside.begin() != "..") fs::remove(old);
  }
}

void ModelCheckpoint::save_last(Context& context) const {
  // The run's own folder has one already.
  if (options_.save_last && options_.dirpath) {
    context.save_checkpoint(folder_ / "last.safetensors", options_.save_weights_only);
  }
}

fs::path ModelCheckpoint::free_path(const Context& context, const fs::path& replaced) const {
  const std::string name = detail::checkpoint_name(options_.filename, with_position(context),
                                                   options_.auto_insert_metric_name);
  fs::path path = folder_ / (name + ".safetensors");
  for (int version = 1; options_.enable_version_counter && path != replaced && fs::exists(path);
       ++version) {
    path = folder_ / fmt::format("{}-v{}.safetensors", name, version);
  }
  return path;
}

State ModelCheckpoint::state_dict() const {
  State state;
  state.set_text("ranked_by", options_.monitor.value_or("") + " " + options_.mode);
  if (last_step_saved_) state.set_integer("last_step_saved", *last_step_saved_);
  state.set_integer("has_validated", has_validated_ ? 1 : 0);
  state.set_integer("waiting_for_validation", waiting_for_validation_ ? 1 : 0);
  for (size_t rank = 0; rank < kept_.size(); ++rank) {
    state.set_text(fmt::format("kept.{}.path", rank), kept_[rank].path.string());
    state.set_number(fmt::format("kept.{}.score", rank), kept_[rank].score);
  }
  return state;
}

void ModelCheckpoint::load_state_dict(const State& state) {
  if (state.text("ranked_by") != options_.monitor.value_or("") + " " + options_.mode) return;
  if (state.contains("last_step_saved")) last_step_saved_ = state.integer("last_step_saved");
  has_validated_ = state.integer("has_validated") != 0;
  waiting_for_validation_ = state.integer("waiting_for_validation") != 0;
  kept_.clear();
  for (State kept = state.part("kept.0"); !kept.empty();
       kept = state.part(fmt::format("kept.{}", kept_.size()))) {
    kept_.push_back({kept.text("path"), kept.number("score")});
  }
}

}  // namespace fulmen
