#pragma once

#include <fulmen/trainer/callback.h>

namespace fulmen {

struct BackboneFinetuningOptions {
  int64_t unfreeze_backbone_at_epoch = 10;
  /// The factor on the backbone's rate as an epoch, counted from 1, starts.
  std::function<double(int64_t)> lambda_func = [](int64_t /*epoch*/) { return 2.0; };
  double backbone_initial_ratio_lr = 0.1;
  std::optional<double> backbone_initial_lr;
  bool should_align = true;
  bool train_bn = true;
  bool verbose = false;
  std::vector<std::string> backbone = {"backbone"};

  void describe(Schema& schema);
};

/// Freezes the backbone for the first epochs. It then trains at a rate of its own, which starts low
/// and doubles with each epoch until it meets the head's.
class BackboneFinetuning : public Callback {
 public:
  using Options = BackboneFinetuningOptions;
  explicit BackboneFinetuning(const Options& options = {});

  void setup(Context& context, Stage stage) override;
  void on_train_epoch_start(Context& context) override;
  void on_train_batch_start(Context& context, const Batch& batch, int64_t index) override;
  void on_train_end(Context& context) override;

  State state_dict() const override;
  void load_state_dict(const State& state) override;

 private:
  void set_rate(Context& context, size_t optimizer);

  Options options_;
  std::vector<at::Tensor> frozen_;
  /// The backbone's present rate in each optimizer.
  std::map<size_t, double> rates_;
};

}  // namespace fulmen
