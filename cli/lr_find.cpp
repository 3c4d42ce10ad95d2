#include <ATen/ops/tensor.h>
#include <fmt/format.h>
#include <fulmen/callbacks/ranks.h>
#include <fulmen/cli/lr_find.h>
#include <fulmen/cli/report/chart.h>
#include <fulmen/core/console.h>
#include <fulmen/core/files.h>
#include <fulmen/distributed/group.h>

#include <cmath>
#include <set>

namespace fulmen::detail {
namespace {

class RisingRate : public LrScheduler {
 public:
  explicit RisingRate(LrFindOptions options) : options_(std::move(options)) {}

  double learning_rate(const SchedulePoint& point) const override {
    // Lightning's rates: the first is min_lr, and the last is max_lr.
    const double way = point.count == 0 ? 0
                                        : static_cast<double>(point.count + 1) /
                                              static_cast<double>(options_.num_training);
    if (options_.mode == "linear") return std::lerp(options_.min_lr, options_.max_lr, way);
    return std::exp(std::lerp(std::log(options_.min_lr), std::log(options_.max_lr), way));
  }

 private:
  LrFindOptions options_;
};

// Keeps each window's loss by its rate, until the rates run out or the loss takes off.
class RangeTest : public Callback {
 public:
  explicit RangeTest(LrFindOptions options) : options_(std::move(options)) {}

  void on_fit_start(Context& context) override {
    if (context.optimizer_count() != 1)
      throw OptionError("model", "has several optimizers, and lr-find takes one. Set 'optimizer'.");
    context.run_dir();
  }

  void on_train_batch_start(Context& context, const Batch& /*batch*/, int64_t /*index*/) override {
    step_ = context.global_step();
    rate_ = context.group_settings(0).front().lr;
  }

  void on_train_batch_end(Context& context, const Loss& loss, const Batch& batch,
                          int64_t /*index*/) override {
    if (loss_counts(context, loss, batch))
      window_ += at::tensor({loss.value.item<double>() * loss.weight, loss.weight}, at::kDouble);
    if (context.global_step() == step_) return;
    const at::Tensor sums = context.all_reduce(window_, Reduce::sum);
    window_.zero_();
    const double mean = sums[0].item<double>() / sums[1].item<double>();
    if (context.applied_steps(0) > std::ssize(losses)) {
      record(mean);
      failures_ = 0;
    } else if (!losses.empty() && sums[1].item<double>() > 0) {
      // The rate waits while steps are skipped. A few may be a bad batch's, or the loss scale's.
      has_diverged = ++failures_ >= (std::isfinite(mean) ? 20 : 3);
    }
    if (has_diverged || std::ssize(losses) >= options_.num_training) context.request_stop();
  }

  std::vector<Sample> losses;
  bool has_diverged = false;

 private:
  void record(double loss) {
    constexpr double kKept = 0.98;
    losses.push_back({rate_, loss});
    average_ = kKept * average_ + (1 - kKept) * loss;
    const double smoothed = average_ / (1 - std::pow(kKept, losses.size()));
    best_ = std::fmin(best_, smoothed);
    // As a distance, so that it holds for a loss below 0 too.
    has_diverged = options_.early_stop_threshold &&
                   !(smoothed - best_ <= (*options_.early_stop_threshold - 1) * std::abs(best_));
  }

  LrFindOptions options_;
  at::Tensor window_ = at::tensor({0.0, 0.0}, at::kDouble);
  int64_t step_ = 0;
  int64_t failures_ = 0;
  double rate_ = 0;
  double average_ = 0;
  double best_ = NAN;
};

// Whether five steps in a row are lower than the first ones, by more than noise could make them.
bool has_fallen(std::span<const Sample> losses) {
  constexpr size_t kStretch = 5;
  if (losses.size() < 2 * kStretch) return false;
  std::vector<double> jumps;
  double lowest = INFINITY;
  for (size_t index = 0; index + kStretch <= losses.size(); ++index) {
    jumps.push_back(std::abs(losses[index + 1].y - losses[index].y));
    lowest = std::min(lowest, mean_of(losses.subspan(index, kStretch)));
  }
  // The median jump between neighbours is about one standard deviation of the noise.
  const auto middle = jumps.begin() + std::ssize(jumps) / 2;
  std::ranges::nth_element(jumps, middle);
  return mean_of(losses.first(std::max(kStretch, losses.size() / 5))) - lowest > 2 * *middle;
}

// Where the loss fell most, from the steps before a rate to those after it. A running average would
// lag, and lead to a rate at which training is already unstable.
std::optional<double> suggested_rate(std::span<const Sample> losses) {
  if (!has_fallen(losses)) return std::nullopt;
  const size_t reach = std::max<size_t>(2, losses.size() / 12);
  std::optional<double> rate;
  double steepest = 0;
  for (size_t index = reach; index + reach < losses.size(); ++index) {
    const double fall =
        mean_of(losses.subspan(index - reach, reach)) - mean_of(losses.subspan(index + 1, reach));
    if (!(fall > steepest)) continue;
    steepest = fall;
    rate = losses[index].x;
  }
  return rate;
}

std::vector<Sample> smoothed(std::span<const Sample> losses) {
  std::vector<Sample> means;
  for (size_t index = 0; index < losses.size(); ++index) {
    const size_t reach = std::min({size_t{3}, index, losses.size() - 1 - index});
    means.push_back({losses[index].x, mean_of(losses.subspan(index - reach, 2 * reach + 1))});
  }
  return means;
}

void write_curve(const std::filesystem::path& folder, std::span<const Sample> losses,
                 const LrFindOptions& options, std::optional<double> suggestion) {
  std::string table = "lr,loss\n";
  for (const auto& [rate, loss] : losses) table += fmt::format("{},{}\n", rate, loss);
  write_file_atomically(folder / "lr_find.csv", {table});
  // A loss that has taken off would flatten the rest.
  const double highest = losses.front().y + std::abs(losses.front().y) / 2;
  while (losses.size() > 2 && !(losses.back().y <= highest))
    losses = losses.first(losses.size() - 1);
  const std::vector<Sample> means = smoothed(losses);
  Chart chart{.title = "Training loss: each step's (dotted), and smoothed",
              .x_label = "learning rate",
              .x_axis = options.mode == "linear" ? Chart::Axis::linear : Chart::Axis::logarithmic,
              .lines = {{losses, {6, 2}}, {means, {2}}}};
  if (suggestion)
    chart.places = {{*suggestion, fmt::format("suggested: {:.2g}", *suggestion), {1, 1}}};
  constexpr Frame kFrame{.height = 400};
  write_file_atomically(folder / "lr_find.svg",
                        {svg_image(kFrame.width, kFrame.height, draw(chart, kFrame))});
}

// Removes whatever could end the test early, change the rate, or write logs and checkpoints.
Config for_range_test(Config config) {
  if (config.ckpt_path)
    throw OptionError("ckpt_path",
                      "would resume a run, and lr-find starts afresh. Use weights_path.");
  if (config.trainer.fast_dev_run > 0)
    throw OptionError("trainer.fast_dev_run", "leaves lr-find too few steps. Remove it.");
  TrainerOptions& trainer = config.trainer;
  trainer.max_epochs = trainer.max_steps = -1;
  trainer.min_epochs = trainer.min_steps = std::nullopt;
  trainer.max_time.reset();
  trainer.limit_val_batches = trainer.overfit_batches.value() > 0 ? BatchCount(1.0) : BatchCount(0);
  trainer.val_check_interval = BatchCount(1.0);
  trainer.check_val_every_n_epoch = trainer.save_last_every_n_epochs = 1;
  trainer.logger = trainer.enable_checkpointing = trainer.enable_model_summary = false;
  std::erase_if(config.callbacks, [](const Choice<Callback>& choice) {
    const std::set<std::string> unwanted = {
        "PrintPrediction",     "SpikeDetection",    "StochasticWeightAveraging", "Timer",
        "LearningRateMonitor", "ThroughputMonitor", "DeviceStatsMonitor",        "GradientMonitor"};
    const Callback::Role role = choice.build()->role();
    return role == Callback::Role::checkpoint || role == Callback::Role::monitor ||
           unwanted.contains(choice.class_name);
  });
  config.loggers.clear();
  config.lr_scheduler.reset();
  return config;
}

}  // namespace

void LrFindOptions::describe(Schema& schema) {
  schema.field("min_lr", min_lr, "The first rate").above(0);
  schema.field("max_lr", max_lr, "The last rate").above(0);
  schema.field("num_training", num_training, "The rates to try, one applied step each").min(2);
  schema.field("mode", mode, "How the rate rises").one_of({"exponential", "linear"});
  schema
      .field("early_stop_threshold", early_stop_threshold,
             "Stop once the loss is this many times its best; null to go on")
      .above(1);
}

void find_learning_rate(Config config, const LrFindOptions& options) {
  if (options.max_lr <= options.min_lr)
    throw OptionError("max_lr", fmt::format("must be above min_lr ({:g}).", options.min_lr));
  const auto [module, data] = config.seed_and_build();
  // The saved config is the user's, not the one that is cut down for the test.
  const std::string given = config.to_text();
  config = for_range_test(std::move(config));
  TrainerOptions trainer_options = config.trainer_options();
  const auto test = std::make_shared<RangeTest>(options);
  trainer_options.callbacks.push_back(test);
  RunOptions run = config.run_options();
  run.config = given;
  run.lr_scheduler = std::make_shared<RisingRate>(options);
  run.interval = Interval::step;
  run.may_diverge = true;
  Trainer trainer(trainer_options);
  trainer.fit(*module, *data, run);
  if (Group::current().rank() != 0) return;
  if (test->losses.empty())
    throw OptionError("trainer", "allows no training step, so there is no rate to find.");

  const std::optional<double> suggestion = suggested_rate(test->losses);
  const std::filesystem::path folder = trainer.run_dir().value();
  write_curve(folder, test->losses, options, suggestion);
  if (test->has_diverged)
    print(fmt::format("The loss took off at a rate of {:.2g}.", test->losses.back().x));
  print(suggestion ? fmt::format("Suggested learning rate: {:.2g}", *suggestion)
                   : "There is no suggestion: the loss did not clearly fall. Try another --min_lr "
                     "or --max_lr, or a larger --num_training.");
  print(fmt::format("The plot is in {}", (folder / "lr_find.svg").string()));
}

}  // namespace fulmen::detail
