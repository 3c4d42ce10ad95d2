#include <fulmen/callbacks/ema_weight_averaging.h>
#include <fulmen/core/console.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/trainer/module.h>

namespace fulmen {

void EMAWeightAveragingOptions::describe(Schema& schema) {
  detail::describe_average_device(schema, device);
  schema.field("use_buffers", use_buffers, "Average the buffers too, rather than copy them");
  schema.field("decay", decay, "The share of the average that each update keeps").min(0).max(1);
  schema
      .field("update_every_n_steps", update_every_n_steps,
             "Applied steps between updates; 0 for none after steps")
      .min(0);
  schema.field("update_starting_at_step", update_starting_at_step, "The first step to update after")
      .min(0);
  schema
      .field("update_starting_at_epoch", update_starting_at_epoch,
             "From this epoch on, also update at the epoch's end")
      .min(0);
  for (const char* name : {"avg_fn", "multi_avg_fn"})
    schema.unsupported(name, {}, "The average is exponential.");
}

EMAWeightAveraging::EMAWeightAveraging(const Options& options)
    : options_(checked(options, "EMAWeightAveraging")) {}

void EMAWeightAveraging::setup(Context& /*context*/, Stage stage) {
  average_ = {};
  applied_before_epoch_ = 0;
  is_validated_ = owes_update_ = false;
  is_training_ = stage == Stage::fit;
}

std::function<void()> EMAWeightAveraging::prepare_update(const Context& context) {
  return average_.prepare_to_add(context, 1 - options_.decay, options_.use_buffers,
                                 options_.device == "cpu");
}

void EMAWeightAveraging::update_if_owed(const Context& context) {
  if (std::exchange(owes_update_, false)) prepare_update(context)();
}

void EMAWeightAveraging::on_train_epoch_start(Context& context) { update_if_owed(context); }

void EMAWeightAveraging::on_train_batch_start(Context& context, const Batch& /*batch*/,
                                              int64_t /*index*/) {
  is_validated_ = false;
  step_before_batch_ = context.global_step();
  context.later([&] { skipped_before_batch_ = context.skipped_steps(); });
}

void EMAWeightAveraging::on_train_batch_end(Context& context, const Loss& /*loss*/,
                                            const Batch& /*batch*/, int64_t /*index*/) {
  const int64_t every = options_.update_every_n_steps;
  if (context.global_step() == step_before_batch_ || every == 0 ||
      (step_before_batch_ - skipped_before_batch_) % every != 0 ||
      context.global_step() <= options_.update_starting_at_step.value_or(0))
    return;
  context.later([&, add = prepare_update(context)] {
    if (context.skipped_steps() == skipped_before_batch_) add();
  });
}

void EMAWeightAveraging::on_train_epoch_end(Context& context) {
  const int64_t applied = detail::applied_windows(context);
  const std::optional<int64_t> first = options_.update_starting_at_epoch;
  owes_update_ = std::exchange(applied_before_epoch_, applied) < applied && first &&
                 context.current_epoch() >= *first;
  if (!is_validated_) update_if_owed(context);
}

void EMAWeightAveraging::on_train_end(Context& context) {
  update_if_owed(context);
  if (average_.count() == 0)
    warn("EMAWeightAveraging had no effect: the fit has ended before its first update.");
  context.set_weights(average_.weights());
  is_training_ = false;
}

void EMAWeightAveraging::on_validation_epoch_start(Context& context) {
  is_validated_ = !context.sanity_checking();
  if (weights_to_save().empty()) return;
  const State present = context.weights();
  for (const auto& [name, tensor] : present.tensors()) {
    trained_weights_.set_tensor(
        name, tensor.to(options_.device == "cpu" ? c10::Device(c10::kCPU) : tensor.device(),
                        /*non_blocking=*/false, /*copy=*/true));
  }
  context.set_weights(average_.weights());
}

void EMAWeightAveraging::on_validation_epoch_end(Context& context) {
  if (trained_weights_.empty()) return;
  for (const auto& buffer : context.module().named_buffers())
    validated_buffers_.set_tensor(buffer.key(), buffer->clone());
}

void EMAWeightAveraging::after_evaluation(Context& context) {
  // A buffer that a later hook has changed, such as a calibrated threshold, keeps its new value.
  const State before = std::exchange(validated_buffers_, {});
  for (const auto& buffer : context.module().named_buffers()) {
    if (before.contains(buffer.key()) && !detail::same_bits(*buffer, before.tensor(buffer.key())))
      trained_weights_.erase(buffer.key());
  }
  context.set_weights(std::exchange(trained_weights_, {}));
}

void EMAWeightAveraging::on_exception(Context& context, const std::exception& /*error*/) {
  after_evaluation(context);
}

State EMAWeightAveraging::weights_to_save() const {
  return is_training_ ? average_.weights() : State();
}

State EMAWeightAveraging::state_dict() const {
  State state = average_.state_dict();
  state.set_integer("applied_before_epoch", applied_before_epoch_);
  state.set_integer("is_validated", is_validated_ ? 1 : 0);
  state.set_integer("owes_update", owes_update_ ? 1 : 0);
  return state;
}

void EMAWeightAveraging::load_state_dict(const State& state) {
  if (!is_training_) return;
  average_.load_state_dict(state);
  applied_before_epoch_ = state.integer("applied_before_epoch");
  if (!state.contains("owes_update")) return;
  is_validated_ = state.integer("is_validated") != 0;
  owes_update_ = state.integer("owes_update") != 0;
}

}  // namespace fulmen
