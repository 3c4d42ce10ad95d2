// These are not inline, since `overrides` compares addresses, and each of a host's plugins would
// have its own copy of an inline function.
#include <fulmen/trainer/callback.h>
#include <fulmen/trainer/logger.h>

namespace fulmen {

void Hooks::setup(Context& /*context*/, Stage /*stage*/) {}
void Hooks::teardown(Context& /*context*/, Stage /*stage*/) {}
void Hooks::on_exception(Context& /*context*/, const std::exception& /*error*/) {}
void Hooks::on_load_checkpoint(Context& /*context*/, State& /*checkpoint*/) {}
void Hooks::on_fit_start(Context& /*context*/) {}
void Hooks::on_train_start(Context& /*context*/) {}
void Hooks::on_train_epoch_start(Context& /*context*/) {}
void Hooks::on_train_batch_start(Context& /*context*/, const Batch& /*batch*/, int64_t /*index*/) {}
void Hooks::on_before_zero_grad(Context& /*context*/) {}
void Hooks::on_before_backward(Context& /*context*/, const Loss& /*loss*/) {}
void Hooks::on_after_backward(Context& /*context*/) {}
void Hooks::on_before_optimizer_step(Context& /*context*/, Gradients& /*gradients*/) {}
void Hooks::on_after_optimizer_step(Context& /*context*/, const StepOutcome& /*outcome*/) {}
void Hooks::on_train_batch_end(Context& /*context*/, const Loss& /*loss*/, const Batch& /*batch*/,
                               int64_t /*index*/) {}
void Hooks::on_train_epoch_end(Context& /*context*/) {}
void Hooks::on_train_end(Context& /*context*/) {}
void Hooks::on_fit_end(Context& /*context*/) {}
void Hooks::on_validation_start(Context& /*context*/) {}
void Hooks::on_validation_epoch_start(Context& /*context*/) {}
void Hooks::on_validation_batch_start(Context& /*context*/, const Batch& /*batch*/,
                                      int64_t /*index*/) {}
void Hooks::on_validation_batch_end(Context& /*context*/, const Batch& /*batch*/,
                                    int64_t /*index*/) {}
void Hooks::on_validation_epoch_end(Context& /*context*/) {}
void Hooks::on_validation_end(Context& /*context*/) {}
void Hooks::on_test_start(Context& /*context*/) {}
void Hooks::on_test_epoch_start(Context& /*context*/) {}
void Hooks::on_test_batch_start(Context& /*context*/, const Batch& /*batch*/, int64_t /*index*/) {}
void Hooks::on_test_batch_end(Context& /*context*/, const Batch& /*batch*/, int64_t /*index*/) {}
void Hooks::on_test_epoch_end(Context& /*context*/) {}
void Hooks::on_test_end(Context& /*context*/) {}
void Hooks::on_predict_start(Context& /*context*/) {}
void Hooks::on_predict_epoch_start(Context& /*context*/) {}
void Hooks::on_predict_batch_start(Context& /*context*/, const Batch& /*batch*/,
                                   int64_t /*index*/) {}
void Hooks::on_predict_batch_end(Context& /*context*/, const Batch& /*prediction*/,
                                 const Batch& /*batch*/, int64_t /*index*/) {}
void Hooks::on_predict_epoch_end(Context& /*context*/) {}
void Hooks::on_predict_end(Context& /*context*/) {}

void Callback::enter_forward(ForwardScope& /*scope*/) {}
void Callback::after_evaluation(Context& /*context*/) {}
void Callback::on_sanity_check_start(Context& /*context*/) {}
void Callback::on_sanity_check_end(Context& /*context*/) {}

void Logger::log_histogram(const std::string& /*name*/, const at::Tensor& /*values*/,
                           int64_t /*step*/) {}

}  // namespace fulmen
