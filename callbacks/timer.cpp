#include <fmt/format.h>
#include <fulmen/callbacks/timer.h>
#include <fulmen/core/console.h>

namespace fulmen {

void TimerOptions::describe(Schema& schema) {
  schema.field("duration", duration, "Stop training after this long: DD:HH:MM:SS, or {hours: 2}");
  schema.field("interval", interval, "Stop after a step, or only after an epoch")
      .one_of({"step", "epoch"});
  schema.field("verbose", verbose, "Say when the time is up");
}

Timer::Timer(const Options& options) : options_(checked(options, "Timer")) {}

std::optional<Duration> Timer::time_remaining() const {
  return options_.duration ? std::optional(*options_.duration - time_elapsed()) : std::nullopt;
}

void Timer::setup(Context& /*context*/, Stage stage) {
  watch(stage) = {};
  has_asked_to_stop_ = false;
}

void Timer::teardown(Context& /*context*/, Stage /*stage*/) {
  for (detail::Stopwatch& each : watches_) each.stop();
}

void Timer::restart(Stage stage) { (watch(stage) = {}).start(); }

void Timer::on_train_batch_end(Context& context, const Loss& /*loss*/, const Batch& /*batch*/,
                               int64_t /*index*/) {
  if (options_.interval == "step") stop_if_late(context);
}

void Timer::stop_if_late(Context& context) {
  if (time_remaining().value_or(Duration::max()) > Duration(0)) return;
  context.request_stop();
  if (!std::exchange(has_asked_to_stop_, true) && options_.verbose)
    note(fmt::format("Timer: the time is up, after {:.0f} seconds.", time_elapsed().count()));
}

}  // namespace fulmen
