#pragma once

#include <fulmen/trainer/context.h>

namespace fulmen::detail {

/// The number of steps that were not skipped.
inline int64_t applied_windows(const Context& context) {
  return context.global_step() - context.skipped_steps();
}

/// Adds the `device` option of a callback that averages.
void describe_average_device(Schema& schema, std::optional<std::string>& device);

/// A running average of a module's weights. It is in float32 at least: a small share of a
/// difference would be lost in 16 bits.
class WeightAverage : public Stateful {
 public:
  /// Moves the average by `share` of the way to the module's weights; the first call copies them.
  /// Integers are always copied, as are buffers unless `averages_buffers`.
  void add(const Context& context, double share, bool averages_buffers, bool on_cpu) {
    prepare_to_add(context, share, averages_buffers, on_cpu)();
  }
  /// The same in two parts, of which the first does not wait for a GPU. Call the result before the
  /// next step, if at all.
  std::function<void()> prepare_to_add(const Context& context, double share, bool averages_buffers,
                                       bool on_cpu);

  const State& weights() const { return weights_; }
  int64_t count() const { return count_; }

  /// Leaves out a frozen parameter that is its own average.
  State state_dict() const override;
  void load_state_dict(const State& state) override;
  /// After loading, takes the parameters that `state_dict` left out from the module.
  void complete(const Context& context);

 private:
  struct Frozen {
    at::Tensor parameter;
    /// Its master, if it has one.
    at::Tensor value;
  };

  void move_towards(const State& present, double share, const Module& module,
                    bool averages_buffers);

  State weights_;
  std::map<std::string, Frozen> frozen_;
  int64_t count_ = 0;
};

}  // namespace fulmen::detail
