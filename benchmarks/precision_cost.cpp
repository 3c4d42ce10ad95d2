// Times a whole training step of the gpt_nano model in each precision, as a ratio to float32.
// The precisions take turns, so that a machine that speeds up or slows down affects them alike.
#include <ATen/Parallel.h>
#include <fmt/format.h>
#include <fulmen/fulmen.h>
#include <fulmen/models/gpt.h>

#include <algorithm>

namespace {

using Clock = std::chrono::steady_clock;

constexpr int kRounds = 7;
constexpr int64_t kWarmUpSteps = 5;
constexpr int64_t kTimedSteps = 30;

struct Stopwatch : fulmen::Callback {
  void on_train_batch_start(fulmen::Context& /*context*/, const fulmen::Batch& /*batch*/,
                            int64_t index) override {
    if (index == kWarmUpSteps) start = Clock::now();
  }
  void on_train_end(fulmen::Context& /*context*/) override { elapsed = Clock::now() - start; }

  Clock::time_point start;
  fulmen::Duration elapsed{};
};

double milliseconds_per_step(const std::string& precision) {
  constexpr int64_t kBatchSize = 12;
  fulmen::seed_everything(0);
  fulmen::Gpt model({.bias = false, .activation = "gelu"});
  const auto tokens = at::randint(256, {kBatchSize * (kWarmUpSteps + kTimedSteps), 64}, at::kLong);
  const auto stopwatch = std::make_shared<Stopwatch>();
  fulmen::Trainer({.precision = precision,
                   .max_epochs = 1,
                   .gradient_clip_val = 1,
                   .enable_checkpointing = false,
                   .enable_progress_bar = false,
                   .enable_model_summary = false,
                   .logger = false,
                   .callbacks = {stopwatch}})
      .fit(model, fulmen::DataLoader({{"x", tokens}, {"y", tokens.roll(-1, 1)}},
                                     {.batch_size = kBatchSize}));
  return 1000 * stopwatch->elapsed.count() / kTimedSteps;
}

double median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

}  // namespace

int main() {
  const std::vector<std::string> precisions = {"32-true", "16-mixed", "bf16-mixed"};
  std::map<std::string, std::vector<double>> times;
  std::map<std::string, std::vector<double>> ratios;
  for (int round = 0; round < kRounds; ++round) {
    for (const std::string& precision : precisions) {
      times[precision].push_back(milliseconds_per_step(precision));
      ratios[precision].push_back(times[precision].back() / times[precisions.front()].back());
    }
  }
  fmt::print("gpt_nano step on {} threads, median of {} rounds\n", at::get_num_threads(), kRounds);
  for (const std::string& precision : precisions) {
    const auto [lowest, highest] = std::ranges::minmax(ratios[precision]);
    fmt::print("{:12}{:7.1f} ms  {:.2f} times 32-true ({:.2f} to {:.2f})\n", precision,
               median(times[precision]), median(ratios[precision]), lowest, highest);
  }
}
