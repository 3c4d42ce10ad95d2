#pragma once

#include <fulmen/cli/shadow_precision.h>
#include <fulmen/trainer/callback.h>

namespace fulmen::detail {

/// Shows each operation of a float32 fit to other precisions, which measure what they would make
/// of it. The fit itself is left as it is.
class LayerProbe final : public Callback, public Interceptor {
 public:
  explicit LayerProbe(std::vector<ShadowPrecision> shadows) : shadows_(std::move(shadows)) {}

  void on_fit_start(Context& context) override;
  void on_train_batch_start(Context& context, const Batch& batch, int64_t index) override;
  void enter_forward(ForwardScope& scope) override;
  void on_before_backward(Context& context, const Loss& loss) override;
  void on_after_backward(Context& context) override;

  /// For each precision.
  std::vector<std::vector<LayerError>> ranking() const;
  const std::filesystem::path& run_dir() const { return run_dir_; }

 private:
  void run(const Operation& operation, Operands& operands, Compute compute) override;

  std::vector<ShadowPrecision> shadows_;
  std::filesystem::path run_dir_;
  c10::Device device_ = c10::kCPU;
};

}  // namespace fulmen::detail
