#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/core/formats/safetensors.h>
#include <fulmen/trainer/table_schedule.h>

namespace fulmen {

void TableLROptions::describe(Schema& schema) {
  schema
      .field("path", path,
             "A safetensors file whose 'factors' have a row for each step or epoch, and a column "
             "for each group")
      .required()
      .must_exist();
}

TableLR::TableLR(const Options& options) {
  const State file = read_safetensors(checked(options, "lr_scheduler").path);
  const auto table = [&](const std::string& name) {
    const at::Tensor values = file.tensors().contains(name) ? file.tensor(name) : at::Tensor();
    if (!values.defined() || values.numel() == 0 || values.dim() < 1 || values.dim() > 2) {
      throw OptionError("path",
                        fmt::format("names a file without a table '{}'. Save one with a row "
                                    "for each step, and a column for each group.",
                                    name));
    }
    return values.to(at::kDouble).reshape({values.size(0), -1});
  };
  factors_ = table("factors");
  if (file.contains("momentum")) momentum_ = table("momentum");
}

double TableLR::value_at(const at::Tensor& table, const SchedulePoint& point) const {
  const int64_t rows = table.size(0);
  if (const int64_t needed = std::max(point.count, point.planned_count.value_or(0));
      needed > rows) {
    throw OptionError("lr_scheduler.path",
                      fmt::format("has rates for {} steps or epochs, and this run needs {}. Export "
                                  "the job again with a Trainer that runs as long.",
                                  rows, needed));
  }
  // The schedule advances once more after the run's last step.
  const double* row =
      table.const_data_ptr<double>() + std::min(point.count, rows - 1) * table.size(1);
  return detail::value_for_group({row, row + table.size(1)}, point, "path");
}

double TableLR::learning_rate(const SchedulePoint& point) const {
  return point.base_lr * value_at(factors_, point);
}

std::optional<double> TableLR::momentum(const SchedulePoint& point) const {
  return momentum_.defined() ? std::optional(value_at(momentum_, point)) : std::nullopt;
}

}  // namespace fulmen
