#include <fmt/format.h>
#include <fmt/ranges.h>
#include <fulmen/backend/kernels/products.h>
#include <fulmen/data/images/image_folder_data.h>
#include <fulmen/fulmen.h>

#include "cases.h"
#include "user_gpt.h"

namespace fulmen::bench {
namespace {

// Times all that happens after the first steps: loading, logging and the hooks too.
struct Stopwatch : Callback {
  struct Options {
    int64_t warm_up = 1;
    void describe(Schema& schema) { schema.field("warm_up", warm_up, "Untimed steps").min(1); }
  };
  explicit Stopwatch(const Options& options) : warm_up(options.warm_up) {}

  void on_train_batch_end(Context& context, const Loss& loss, const Batch& /*batch*/,
                          int64_t /*index*/) override {
    const int64_t step = context.global_step();
    if (step != warm_up && step != context.planned_steps()) return;
    // This also waits for a GPU to catch up.
    const auto last_loss = loss.value.item<double>();
    if (step == warm_up) start = Clock::now();
    if (step != context.planned_steps()) return;
    const auto steps = static_cast<double>(std::max<int64_t>(1, step - warm_up));
    print(fmt::format(R"({{"seconds": {}, "loss": {}, "ended": {}}})", seconds_since(start) / steps,
                      last_loss,
                      Duration(std::chrono::system_clock::now().time_since_epoch()).count()));
  }

  void on_predict_batch_start(Context& /*context*/, const Batch& /*batch*/,
                              int64_t /*index*/) override {
    start = Clock::now();
  }
  void on_predict_batch_end(Context& /*context*/, const Batch& prediction, const Batch& /*batch*/,
                            int64_t index) override {
    if (index != warm_up) return;
    const double seconds = seconds_since(start);
    const at::Tensor tokens = prediction.begin()->second;
    print(
        fmt::format(R"({{"seconds": {}, "tokens": [{}]}})", seconds,
                    fmt::join(std::span(tokens.const_data_ptr<int64_t>(), tokens.numel()), ", ")));
  }

  int64_t warm_up;
  Clock::time_point start;
};

// The shortest time for the product that real_size.py takes as the limit.
void time_product() {
  const at::Tensor left = at::randn({1024, 768});
  const at::Tensor right = at::randn({3072, 768}).t();
  const at::Tensor result = at::empty({1024, 3072});
  double best = HUGE_VAL;
  for (int run = 0; run < 10; ++run) {
    const auto start = Clock::now();
    detail::multiply_into(result, left, right, 0);
    best = std::min(best, seconds_since(start));
  }
  print(fmt::format(R"({{"seconds": {}}})", best));
}

// One epoch, with the listing and the check of the folder.
void time_pictures(const std::string& folder, int64_t workers) {
  const auto start = Clock::now();
  ImageFolderData data(
      {.train = folder, .loader = {.batch_size = 32, .shuffle = true, .num_workers = workers}});
  DataLoader loader = data.train_dataloader().value();
  double sum = 0;
  while (const std::optional<Batch> batch = loader.next())
    sum += (*batch)["x"].slice(2, 0, {}, 32).slice(3, 0, {}, 32).mean().item<double>();
  print(fmt::format(R"({{"seconds": {}, "mean": {}}})", seconds_since(start),
                    sum / static_cast<double>(loader.size())));
}

}  // namespace
}  // namespace fulmen::bench

int main(int argc, char** argv) {
  using namespace fulmen::bench;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 4 && words[0] == "update") {
    time_update(words[1], std::stol(words[2]), std::stol(words[3]));
  } else if (words.size() == 6 && words[0] == "device_update") {
    time_device_update(words[1], words[2], std::stol(words[3]), std::stol(words[4]),
                       std::stol(words[5]));
  } else if (words.size() == 5 && words[0] == "plain_mlp") {
    time_plain_mlp(words[1], words[2], std::stol(words[3]), std::stol(words[4]));
  } else if (words.size() == 3 && words[0] == "pictures") {
    time_pictures(words[1], std::stol(words[2]));
  } else if (words.size() == 2 && words[0] == "prediction") {
    time_prediction(words[1]);
  } else if (words.size() == 1 && words[0] == "product") {
    time_product();
  } else if (words.size() == 2 && words[0] == "load") {
    const auto start = Clock::now();
    const fulmen::ExportedNetwork network(words[1]);
    fulmen::print(fmt::format(R"({{"seconds": {}}})", seconds_since(start)));
  } else {
    return fulmen::App().add<Stopwatch>("Stopwatch").add<UserGpt>("UserGpt").run(words);
  }
}
