// What a Stepper does outside the step: taking on a model and optimizers, and saving its state.
#include <fmt/format.h>
#include <fulmen/core/error.h>
#include <fulmen/optim/any_optimizer.h>
#include <fulmen/optim/optimizer.h>
#include <fulmen/plugins/stepper.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <unordered_set>

namespace fulmen::detail {

Stepper::Stepper(const PrecisionSettings& settings)
    : settings_(settings), scaler_(settings.scaler), masters_(settings.cast) {}

void Stepper::attach(const torch::nn::Module& model, const Setting& setting) {
  if (model_ != nullptr)
    throw Error("this precision plugin already serves another loop. Give each loop its own.");
  model_ = &model;
  setting_ = setting;
  try {
    list_parameters();
    masters_.cast(model);
  } catch (...) {
    detach();
    throw;
  }
  scaler_ = GradScaler(settings_.scaler);
  windows_ = skipped_windows_ = 0;
}

void Stepper::set_optimizers(const std::vector<torch::optim::Optimizer*>& optimizers, Mode mode) {
  mode_ = mode;
  try {
    for (torch::optim::Optimizer* optimizer : optimizers)
      slots_.emplace_back(*model_, *optimizer, slots_.size(), mode == Mode::own_loop);
    list_parameters();
    for (const OptimizerSlot& slot : slots_) {
      refuse_unsupported_closure(slot);
      if (slot.builtin != nullptr) slot.builtin->use_kernels(setting_.kernels);
    }
  } catch (...) {
    clear_optimizers();
    throw;
  }
  for (const NamedParameter& parameter : parameters_) parameter.tensor.mutable_grad().reset();
  arm_guards();
}

void Stepper::clear_optimizers() {
  reduction_.reset();
  scale_on_device_.reset();
  slots_.clear();
  outcomes_.clear();
  window_open_ = buffers_taken_ = false;
  buffers_ = {};
}

void Stepper::detach() {
  clear_optimizers();
  masters_.release();
  claim_.release();
  parameters_.clear();
  untrained_.clear();
  model_ = nullptr;
}

void Stepper::list_parameters() {
  parameters_.clear();
  untrained_.clear();
  std::unordered_set<const void*> seen;
  for (const OptimizerSlot& slot : slots_) {
    for (const NamedParameter& parameter : slot.parameters) {
      if (seen.insert(parameter.tensor.unsafeGetTensorImpl()).second) {
        parameters_.push_back(parameter);
      } else if (mode_ != Mode::manual) {
        throw Error(
            fmt::format("the parameter '{}' is in two optimizers, so one gradient would step it "
                        "twice. Keep it in one, or optimize manually.",
                        parameter.name));
      }
    }
  }
  for (const NamedParameter& parameter : parameters_of(*model_)) {
    if (seen.insert(parameter.tensor.unsafeGetTensorImpl()).second) untrained_.push_back(parameter);
  }
  parameters_.insert(parameters_.end(), untrained_.begin(), untrained_.end());
  claim_.add(parameters_);
}

// A hand-written loop may add a group to its optimizer at any time.
void Stepper::refresh_parameters() {
  for (OptimizerSlot& slot : slots_) {
    const auto without_canary = slot.guard.disarmed();
    if (trains_exactly(*slot.optimizer, slot.parameters)) continue;
    slot.parameters = trained_parameters(*model_, *slot.optimizer, slot.index);
    list_parameters();
  }
}

void Stepper::refuse_unsupported_closure(const OptimizerSlot& slot) const {
  if (!is_lbfgs(*slot.optimizer)) return;
  if (mode_ != Mode::automatic || slots_.size() > 1) {
    throw InputError(
        "LBFGS evaluates the loss again inside its step. That works only under a Trainer, with "
        "automatic optimization and no second optimizer.");
  }
  const auto is_16_bit = [](const NamedParameter& parameter) {
    return c10::isReducedFloatingType(parameter.tensor.scalar_type());
  };
  if (!settings_.cast.master_weights && std::ranges::any_of(slot.parameters, is_16_bit)) {
    throw OptionError("trainer.precision",
                      "rounds each trial step of LBFGS to 16 bits, which corrupts its history. Use "
                      "a mixed precision, or set amp.master_weights.");
  }
}

const OptimizerSlot& Stepper::slot(size_t optimizer) const {
  if (optimizer < slots_.size()) return slots_[optimizer];
  throw Error(
      fmt::format("there is no optimizer {}: this run has {}, numbered from 0. A config's "
                  "'optimizer' section replaces all of the module's own.",
                  optimizer, slots_.size()));
}

State Stepper::state_dict() const {
  State state;
  state.set_integer("windows", windows_);
  state.set_integer("skipped_windows", skipped_windows_);
  state.set_integer("window_open", window_open_ ? 1 : 0);
  state.set_part("scaler", scaler_.state_dict());
  for (const OptimizerSlot& slot : slots_)
    state.set_part(std::to_string(slot.index), slot.state_dict());
  if (std::ranges::count(slots_, Phase::scaled, &OptimizerSlot::phase) > 0) {
    state.set_part("window", window_.save(scaler_.scale(), parameters_));
  }
  if (!buffers_taken_) return state;
  for (const auto& buffer : model_->named_buffers()) {
    if (const at::Tensor copy = buffers_.copy_of(buffer.value()); copy.defined())
      state.set_tensor("buffers_before_window." + buffer.key(), copy);
  }
  return state;
}

void Stepper::load_state_dict(const State& state) {
  windows_ = state.integer("windows");
  skipped_windows_ = state.integer("skipped_windows");
  window_open_ = state.integer("window_open") != 0;
  arm_guards();
  scaler_.load_state_dict(state.part("scaler"));
  for (OptimizerSlot& slot : slots_) {
    // An optimizer may have been added since.
    if (const State own = state.part(std::to_string(slot.index)); !own.empty())
      slot.load_state_dict(own);
    if (window_open_ && mode_ != Mode::manual) slot.phase = Phase::scaled;
  }
  if (const State window = state.part("window"); !window.empty()) {
    for (const NamedParameter& parameter : untrained_) parameter.tensor.mutable_grad().reset();
    const Float32View view(masters_, tensors_of(parameters_));
    window_.load(window, scaler_.scale(), parameters_);
    seal();
  }
  const State copies = state.part("buffers_before_window");
  if (copies.empty()) return;
  before_forward();
  for (const auto& buffer : model_->named_buffers()) {
    const at::Tensor copy = buffers_.copy_of(buffer.value());
    if (copy.defined() && copies.contains(buffer.key())) copy.copy_(copies.tensor(buffer.key()));
  }
}

}  // namespace fulmen::detail
