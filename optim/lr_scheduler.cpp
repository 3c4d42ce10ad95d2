#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/optim/lr_scheduler.h>

namespace fulmen::detail {

void describe_common_schedule_options(Schema& schema) {
  schema.unsupported("last_epoch", {"-1"}, "To continue a schedule, resume with ckpt_path.");
  schema.without_effect("verbose");
}

double value_for_group(const std::vector<double>& values, const SchedulePoint& point,
                       const std::string& option) {
  if (values.size() == 1) return values.front();
  if (values.size() == point.group_count) return values[point.group];
  throw OptionError(
      "lr_scheduler." + option,
      fmt::format("holds {} values. Give one, or one for each of the {} parameter groups.",
                  values.size(), point.group_count));
}

}  // namespace fulmen::detail
