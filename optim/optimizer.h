#pragma once

#include <c10/util/FunctionRef.h>
#include <fulmen/core/schema.h>
#include <fulmen/optim/custom_optimizer.h>
#include <fulmen/optim/device_step.h>
#include <fulmen/optim/group_of.h>
#include <fulmen/optim/step_guard.h>

#include <unordered_map>

namespace fulmen::detail {

class MasterWeights;
struct UpdateRule;

/// A complex tensor as pairs of reals.
at::Tensor as_real(const at::Tensor& tensor);

/// What an optimizer remembers about one parameter.
struct ParameterState {
  int64_t step = 0;
  std::array<at::Tensor, 3> slots;
  /// Defined for the slots that hold 8-bit codes.
  std::array<at::Tensor, 3> exponents;
  /// Which slots the last update made.
  std::array<bool, 3> is_new{};

  /// The slot, filled with zeros on first use.
  at::Tensor& slot(size_t index, const at::Tensor& parameter);
};

/// What fulmen's optimizers share: the loop over parameters, and state that is saved by name.
class BuiltinOptimizer : public torch::optim::Optimizer,
                         public PerParameterState,
                         public SkippableStep {
 public:
  at::Tensor step(LossClosure closure = nullptr) final;

  void report_to(const std::shared_ptr<StepGuard::Status>& guard) { guard_ = guard; }
  void use_kernels(Kernels kernels) { kernels_ = kernels; }
  /// For bfloat16 weights without masters, and their state.
  void use_stochastic_rounding(bool on) { rounds_stochastically_ = on; }
  /// Its blocks of codes cannot be split between ranks.
  virtual bool has_8_bit_state() const { return false; }
  /// Those of device_step.h that will take the gradients as they are now, if any.
  std::optional<Kernels> device_kernels(const MasterWeights* masters) const;
  /// Whether a kernel can take every parameter that has a gradient.
  bool can_scale_in_kernel(const MasterWeights& masters) const;
  /// The step. With `masters`, which needs the above, it reads the gradients through `pending`,
  /// and steps 16-bit parameters in float32 where `masters` says so. `device_stats` need
  /// device kernels.
  void update_all(const MasterWeights* masters, const PendingScale& pending,
                  const DeviceGradStats* device_stats, bool keeps_gradients);
  void step_unless(const at::Tensor& skips) final;
  void uncount_update() final;

  State state_of(const at::Tensor& parameter) const final;
  void load_state_of(const at::Tensor& parameter, const State& state) final;

  void save(torch::serialize::OutputArchive& archive) const final;
  void load(torch::serialize::InputArchive& archive) final;

 protected:
  using SlotNames = std::array<const char*, 3>;
  BuiltinOptimizer(std::unique_ptr<GroupOptions> defaults, SlotNames slot_names);

  virtual std::array<bool, 3> slots_in_use(const torch::optim::OptimizerOptions& options) const = 0;
  /// The rule for fulmen's kernels. `step` counts this update.
  virtual UpdateRule rule_for(const torch::optim::OptimizerOptions& options, int64_t step,
                              bool slots_are_new) const = 0;
  /// The rule in ATen's fused and multi-tensor operations.
  virtual void update_fused(const torch::optim::OptimizerOptions& options,
                            FusedUpdate& update) const = 0;
  /// The rule for one tensor of any other type, layout or device. `state.step` already
  /// counts this update. Complex tensors arrive as pairs of reals.
  virtual void update(const torch::optim::OptimizerOptions& options, const at::Tensor& parameter,
                      const at::Tensor& gradient, ParameterState& state) const = 0;

 private:
  std::vector<const at::Tensor*> with_gradients() const;
  /// The type of the parameter's slots, given the one that it has in the step.
  at::ScalarType slot_type(const at::Tensor& parameter, at::ScalarType type) const;
  UpdateTensors tensors_for(const at::Tensor& parameter, const MasterWeights* masters, size_t group,
                            uint64_t number, ParameterState& state,
                            std::array<bool, 3> slots) const;
  /// `update` on copies, for a tensor that no kernel takes and whose values need rounding.
  void update_copies(const UpdateTensors& tensors) const;
  /// Counts the update. Unless a kernel `takes_all`, it does those tensors that none can take.
  void begin_update(const MasterWeights* masters, bool takes_all,
                    c10::function_ref<void(const UpdateTensors&)> take);

  SlotNames slot_names_;
  std::weak_ptr<StepGuard::Status> guard_;
  Kernels kernels_ = Kernels::aten;
  bool rounds_stochastically_ = false;
  std::vector<const void*> last_updated_;
  std::unordered_map<const void*, ParameterState> states_;
};

/// The options that PyTorch's optimizers have in common, beside `lr` and `weight_decay`.
void describe_common_options(Schema& schema, bool& maximize);

/// The gradient of the objective: negated to maximize, plus the L2 penalty.
at::Tensor penalized(const at::Tensor& gradient, const at::Tensor& parameter, bool maximize,
                     double weight_decay);

template <class OptionsType>
class OptimizerWith : public BuiltinOptimizer {
 public:
  using Options = OptionsType;

  /// Adds a group with options of its own.
  void add_group(std::vector<at::Tensor> parameters, const Options& options) {
    param_groups_.emplace_back(std::move(parameters), std::make_unique<Held>(options));
  }

 protected:
  OptimizerWith(const std::vector<ParameterGroup>& groups, const Options& options,
                SlotNames slot_names)
      : BuiltinOptimizer(std::make_unique<Held>(options), slot_names) {
    for (const ParameterGroup& group : groups)
      param_groups_.emplace_back(group.parameters, Held::make(group, options));
  }

  static const Options& unpack(const torch::optim::OptimizerOptions& options) {
    return dynamic_cast<const Held&>(options).values;
  }

 private:
  // These are for the trainer, which calls them on the base class.
  using BuiltinOptimizer::can_scale_in_kernel;
  using BuiltinOptimizer::device_kernels;
  using BuiltinOptimizer::load_state_of;
  using BuiltinOptimizer::report_to;
  using BuiltinOptimizer::state_of;
  using BuiltinOptimizer::step_unless;
  using BuiltinOptimizer::uncount_update;
  using BuiltinOptimizer::update_all;
  using BuiltinOptimizer::use_kernels;
  using BuiltinOptimizer::use_stochastic_rounding;

  using Held = GroupOf<Options>;
};

}  // namespace fulmen::detail
