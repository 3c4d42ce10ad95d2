#pragma once

#include <ATen/Context.h>
#include <ATen/ops/randn.h>

#include <latch>
#include <thread>

namespace fulmen::test {

/// A host's thread, which draws and computes while this lives.
class Noise {
 public:
  explicit Noise(bool seeds = true)
      : thread_([this, seeds](const std::stop_token& stop) {
          for (uint64_t round = 0; !stop.stop_requested(); ++round) {
            if (seeds) at::manual_seed(round);
            const at::Tensor x = at::randn({16, 16}).requires_grad_();
            x.mm(x).sum().backward();
            if (round == 0) has_begun_.count_down();
          }
        }) {
    has_begun_.wait();
  }

 private:
  std::latch has_begun_{1};
  std::jthread thread_;
};

}  // namespace fulmen::test
