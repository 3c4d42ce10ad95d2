#include <fmt/format.h>
#include <fulmen/trainer/logging/step_log.h>

#include <cmath>

namespace fulmen::detail {

void StepLog::note_outcomes(const std::vector<StepOutcome>& outcomes) {
  columns_ = {{"lr", rates_.front()}, {"loss_scale", outcomes.front().loss_scale}};
  for (const StepOutcome& outcome : outcomes) {
    const double skipped = outcome.applied() ? 0 : 1;
    columns_["grad_norm"] = std::hypot(columns_["grad_norm"], outcome.grad_norm);
    columns_["step_skipped"] = std::max(columns_["step_skipped"], skipped);
    if (rates_.size() == 1) continue;
    columns_[fmt::format("lr/{}", outcome.optimizer_index)] = rates_[outcome.optimizer_index];
    columns_[fmt::format("grad_norm/{}", outcome.optimizer_index)] = outcome.grad_norm;
    columns_[fmt::format("step_skipped/{}", outcome.optimizer_index)] = skipped;
  }
  for (const auto& [name, value] : columns_) log_.store.set(name, value, log_.moment().batches);
}

void StepLog::write_row(int64_t global_step, bool is_last) {
  const bool is_due = every_n_steps_ > 0 && (global_step % every_n_steps_ == 0 || is_last);
  backlog_.add([this, is_due, global_step] {
    Metrics row = log_.moment().loop->take_step_row();
    if (!is_due) return;
    for (const auto& [name, value] : columns_) row[name] = value;
    log_.write_row(std::move(row), global_step - 1);
  });
}

}  // namespace fulmen::detail
