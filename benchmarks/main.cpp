#include <fmt/format.h>
#include <fulmen/fulmen.h>

#include "cases.h"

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
    if (step == warm_up) start = Clock::now();
    if (step != context.planned_steps()) return;
    print(fmt::format(
        R"({{"seconds": {}, "loss": {}, "ended": {}}})",
        seconds_since(start) / static_cast<double>(std::max<int64_t>(1, step - warm_up)),
        loss.value.item<double>(),
        Duration(std::chrono::system_clock::now().time_since_epoch()).count()));
  }

  int64_t warm_up;
  Clock::time_point start;
};

}  // namespace
}  // namespace fulmen::bench

int main(int argc, char** argv) {
  using namespace fulmen::bench;
  const std::vector<std::string> words(argv + 1, argv + argc);
  if (words.size() == 4 && words[0] == "update") {
    time_update(words[1], std::stol(words[2]), std::stol(words[3]));
  } else if (words.size() == 5 && words[0] == "plain_mlp") {
    time_plain_mlp(words[1], words[2], std::stol(words[3]), std::stol(words[4]));
  } else {
    return fulmen::App().add<Stopwatch>("Stopwatch").run(words);
  }
}
