#pragma once

#include <fulmen/core/option_types.h>
#include <fulmen/core/state.h>

#include <cstdlib>

namespace fulmen::detail {

class Stopwatch : public Stateful {
 public:
  void start() {
    stop();
    started_ = Clock::now();
  }
  void stop() {
    before_ = elapsed();
    started_.reset();
  }
  Duration elapsed() const {
    return started_ ? before_ + Duration(Clock::now() - *started_) : before_;
  }

  // As text, so that equal runs have equal tensors.
  State state_dict() const override {
    State state;
    state.set_text("microseconds", std::to_string(static_cast<int64_t>(elapsed().count() * 1e6)));
    return state;
  }
  void load_state_dict(const State& state) override {
    before_ =
        std::chrono::microseconds(std::strtoll(state.text("microseconds").c_str(), nullptr, 10));
    started_.reset();
  }

 private:
  using Clock = std::chrono::steady_clock;

  Duration before_{0};
  std::optional<Clock::time_point> started_;
};

}  // namespace fulmen::detail
