#pragma once

#include <fulmen/plugins/native_amp.h>

namespace fulmen {

/// `fp8-mixed`: linear layers multiply in fp8, and the rest is `bf16-mixed`. It shows what fp8 does
/// to a model's numbers, and is no faster.
class Float8Precision : public NativeAmp {
 public:
  explicit Float8Precision(const Options& options = {});
  /// Internal.
  Float8Precision(const detail::PrecisionPolicy& policy, const Options& options);

  void convert_module(torch::nn::Module& module) override;
  void enter_forward(ForwardScope& scope) override;

 private:
  /// The matrices that `amp.fp8_exclude` does not name.
  std::vector<at::Tensor> weights_;
};

}  // namespace fulmen
