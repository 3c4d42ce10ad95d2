#pragma once

#include <fulmen/distributed/gradient_weight.h>
#include <fulmen/distributed/strategy_options.h>

#include <mutex>

namespace fulmen::detail {

/// For one step, it sums gradients over the ranks, bucket by bucket as backward
/// completes them. Buckets are copies, and their layout depends on nothing but which parameters are
/// trainable, so a resumed run adds in the same order.
///
/// c10d's own Reducer divides by the number of ranks, where a window needs its weights, and cannot
/// do without a backward pass on a rank whose batch is passed over.
class Reduction {
 public:
  /// Starts to agree with the other ranks on the totals and the buckets. `parameters` come in the
  /// order in which their gradients are expected.
  Reduction(ProcessGroup& group, StrategyOptions options, std::vector<at::Tensor> parameters,
            GradientWeight& weight);
  Reduction(const Reduction&) = delete;
  Reduction& operator=(const Reduction&) = delete;
  ~Reduction();

  /// Sends each bucket as soon as the coming backward pass has filled it.
  void follow_backward();
  /// Sends the others. Call it once the gradients are final.
  void send_rest();
  /// Calls `send_rest`, and replaces each gradient by the sum, in float32 at least. A gradient that
  /// no rank has stays undefined.
  void finish();

 private:
  class Hook;
  struct Bucket {
    std::vector<size_t> members;
    size_t bytes = 0;
    at::Tensor values;
    /// `values`, or their 16-bit copy under a compression hook.
    at::Tensor sent;
    std::vector<at::Tensor> views;
    std::function<void()> wait;
  };

  void await_agreement();
  void plan_buckets(const std::vector<bool>& trainable);
  void on_gradient(size_t parameter);
  bool is_complete(const Bucket& bucket) const;
  void send(Bucket& bucket);
  void stop_following();

  ProcessGroup& group_;
  StrategyOptions options_;
  std::vector<at::Tensor> parameters_;
  GradientWeight& weight_;
  std::optional<Work<std::vector<std::string>>> agreement_;
  std::vector<Bucket> buckets_;
  std::vector<size_t> followed_;

  // Autograd calls from a thread of its own for each device.
  std::mutex mutex_;
  std::vector<bool> arrived_;
  std::vector<bool> has_left_;
  size_t sent_ = 0;
  bool sent_too_early_ = false;
};

}  // namespace fulmen::detail
