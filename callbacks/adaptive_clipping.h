#pragma once

#include <fulmen/trainer/callback.h>

// Clips that choose their own threshold. The trainer's clip, if it has one, follows them.
namespace fulmen {

struct UnitwiseClipOptions {
  double clipping = 0.01;
  double eps = 1e-3;
  std::vector<std::string> exclude;

  void describe(Schema& schema);
};

/// Adaptive gradient clipping (Brock et al. 2021): limits each unit's gradient norm to a share of
/// that unit's weight norm. A unit is a row or a filter, or all of a bias.
class UnitwiseClip : public Callback {
 public:
  using Options = UnitwiseClipOptions;
  explicit UnitwiseClip(const Options& options = {});

  bool runs_ahead() const override { return true; }
  void setup(Context& context, Stage stage) override;
  void on_before_optimizer_step(Context& context, Gradients& gradients) override;

 private:
  Options options_;
};

namespace detail {

/// A clip by norm that learns its threshold from a list of numbers kept for each optimizer.
class LearnedClip : public Callback {
 public:
  bool runs_ahead() const final { return true; }
  void setup(Context& context, Stage stage) final;
  void on_before_optimizer_step(Context& context, Gradients& gradients) final;

  State state_dict() const final;
  void load_state_dict(const State& state) final;

 private:
  /// The norm to clip to. It is computed on `norm`'s device, so that the host need not wait for it.
  virtual at::Tensor threshold(const std::vector<double>& memory, const at::Tensor& norm) const = 0;
  virtual void remember(std::vector<double>& memory, double norm, double threshold) const = 0;

  std::map<size_t, std::vector<double>> memories_;
};

}  // namespace detail

struct AutoClipOptions {
  double percentile = 10;

  void describe(Schema& schema);
};

/// AutoClip (Seetharaman et al. 2020): clips to a percentile of all the norms so far.
class AutoClip final : public detail::LearnedClip {
 public:
  using Options = AutoClipOptions;
  explicit AutoClip(const Options& options = {});

 private:
  at::Tensor threshold(const std::vector<double>& memory, const at::Tensor& norm) const override;
  void remember(std::vector<double>& memory, double norm, double threshold) const override;

  Options options_;
};

struct ZClipOptions {
  double alpha = 0.97;
  double z_thresh = 2.5;
  double eps = 1e-6;
  int64_t warmup_steps = 25;

  void describe(Schema& schema);
};

/// ZClip (Kumar et al. 2025): clips a norm that is an outlier against moving statistics, and the
/// further out it is, the harder.
class ZClip final : public detail::LearnedClip {
 public:
  using Options = ZClipOptions;
  explicit ZClip(const Options& options = {});

  void on_fit_start(Context& context) override;

 private:
  at::Tensor threshold(const std::vector<double>& memory, const at::Tensor& norm) const override;
  void remember(std::vector<double>& memory, double norm, double threshold) const override;

  Options options_;
};

}  // namespace fulmen
