#include <ATen/ops/scalar_tensor.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/text.h>
#include <fulmen/trainer/progress_bar.h>

#include <algorithm>

namespace fulmen {
namespace {

constexpr Duration kTerminalPause(0.1);
constexpr Duration kPlainPause(10);
constexpr Duration kValidationPause(2);

std::string clock_text(double seconds) {
  const auto whole = static_cast<int64_t>(std::clamp(seconds, 0.0, 1e12));
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string bar(int64_t done, int64_t total) {
  constexpr size_t kWidth = 10;
  const double share =
      std::min(1.0, static_cast<double>(done) / static_cast<double>(std::max<int64_t>(total, 1)));
  return fmt::format("[{:{}}]", std::string(static_cast<size_t>(share * kWidth), '='), kWidth);
}

}  // namespace

void ProgressBarOptions::describe(Schema& schema) {
  schema.field("refresh_rate", refresh_rate, "Batches between updates, at least; 0 shows nothing")
      .min(0);
  for (const char* name : {"process_position", "leave", "theme", "console_kwargs"})
    schema.without_effect(name);
}

ProgressBar::ProgressBar(const Options& options)
    : options_(checked(options, "ProgressBar")), on_terminal_(detail::stderr_is_terminal()) {}

void ProgressBar::setup(Context& /*context*/, Stage /*stage*/) { last_shown_ = Clock::now(); }

void ProgressBar::teardown(Context& /*context*/, Stage /*stage*/) {
  if (on_terminal_) detail::show_status("");
}

void ProgressBar::on_train_start(Context& context) {
  started_ = Clock::now();
  first_step_ = context.global_step();
}

bool ProgressBar::is_due(int64_t index) const {
  return options_.refresh_rate > 0 && (index + 1) % options_.refresh_rate == 0 &&
         Clock::now() - last_shown_ >= (on_terminal_ ? kTerminalPause : kPlainPause);
}

void ProgressBar::show(const std::string& line, bool to_keep) {
  if (options_.refresh_rate == 0) return;
  last_shown_ = Clock::now();
  if (on_terminal_ && !to_keep) {
    detail::show_status(detail::printable(line));
  } else {
    note(detail::printable(line));
    last_kept_ = last_shown_;
  }
}

std::string ProgressBar::training_line(const Context& context) const {
  const int64_t step = context.global_step();
  const std::optional<int64_t> planned = context.planned_steps();
  const double seconds = Duration(Clock::now() - started_).count();
  const double rate = static_cast<double>(step - first_step_) / seconds;

  std::string line = fmt::format("epoch {} ", epoch_);
  if (on_terminal_ && (planned || context.num_batches() >= 0))
    line += (planned ? bar(step, *planned) : bar(batches_done_, context.num_batches())) + " ";
  line += planned ? fmt::format("step {}/{}", step, *planned) : fmt::format("step {}", step);
  line += fmt::format("  {:.{}f}/s", rate, rate < 1 ? 2 : 1);

  std::optional<double> left;
  if (planned && rate > 0) left = static_cast<double>(*planned - step) / rate;
  if (const auto& limit = context.options().max_time) {
    left = std::min(left.value_or(limit->count()), limit->count() - seconds);
  }
  if (left) line += fmt::format("  {} left", clock_text(*left));
  if (loss_.defined()) line += fmt::format("  loss {:.4g}", loss_.item<double>());
  line += fmt::format("  scale {:.0f}  skipped {}", context.loss_scale(), context.skipped_steps());
  for (const auto& [name, value] : context.progress_bar_metrics()) {
    line += fmt::format("  {} {:.4g}", name, value);
  }
  return line;
}

void ProgressBar::on_train_batch_end(Context& context, const Loss& loss, const Batch& /*batch*/,
                                     int64_t index) {
  const bool is_first = !loss_.defined() && !loss.is_passed_over();
  if (!loss.is_passed_over()) loss_ = loss.value;
  epoch_ = context.current_epoch();
  batches_done_ = index + 1;
  if (is_first || is_due(index) || !coming_loss_.is_empty()) show_training(context);
}

// So as not to wait for a GPU, the line comes a batch later and shows what is known by then.
void ProgressBar::show_training(const Context& context) {
  if (loss_.defined() && !loss_.is_cpu() && coming_loss_.is_empty()) {
    coming_loss_ = detail::Readback(loss_);
    return;
  }
  const at::Tensor newest = loss_;
  if (!coming_loss_.is_empty()) loss_ = std::exchange(coming_loss_, {}).wait();
  context.without_sync([&] { show(training_line(context), /*to_keep=*/false); });
  loss_ = newest;
}

void ProgressBar::show_evaluation(const Context& context, std::string_view activity,
                                  int64_t index) {
  if (!is_due(index)) return;
  const int64_t total = context.num_batches();
  show(total < 0
           ? fmt::format("{} batch {}", activity, index + 1)
           : fmt::format("{} {} batch {}/{}", activity, bar(index + 1, total), index + 1, total),
       /*to_keep=*/false);
}

void ProgressBar::on_validation_batch_end(Context& context, const Batch& /*batch*/, int64_t index) {
  show_evaluation(context, "validating", index);
}

void ProgressBar::on_test_batch_end(Context& context, const Batch& /*batch*/, int64_t index) {
  show_evaluation(context, "testing", index);
}

void ProgressBar::on_predict_batch_end(Context& context, const Batch& /*prediction*/,
                                       const Batch& /*batch*/, int64_t index) {
  show_evaluation(context, "predicting", index);
}

void ProgressBar::on_validation_end(Context& context) {
  if (context.stage() != Stage::fit || context.sanity_checking()) return;
  // The last one is on_train_end's to show.
  if (context.planned_steps() == context.global_step()) return;
  if (Clock::now() - last_kept_ >= kValidationPause) show(training_line(context), /*to_keep=*/true);
}

void ProgressBar::on_train_end(Context& context) {
  show(training_line(context), /*to_keep=*/true);
  loss_.reset();
  coming_loss_ = {};
}

}  // namespace fulmen
