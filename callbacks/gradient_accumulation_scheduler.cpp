#include <fulmen/callbacks/gradient_accumulation_scheduler.h>
#include <fulmen/core/error.h>

namespace fulmen {

void GradientAccumulationSchedulerOptions::describe(Schema& schema) {
  schema
      .field("scheduling", scheduling,
             "The batches in a window from each epoch on, such as {0: 8, 4: 2}")
      .required()
      .min(1);
}

GradientAccumulationScheduler::GradientAccumulationScheduler(const Options& options)
    : options_(checked(options, "GradientAccumulationScheduler")) {
  if (options_.scheduling.begin()->first < 0)
    throw OptionError("scheduling", "has an epoch below 0. Count epochs from 0.");
}

void GradientAccumulationScheduler::setup(Context& context, Stage stage) {
  if (stage == Stage::fit) context.schedule_accumulation(options_.scheduling);
}

}  // namespace fulmen
