#include <fulmen/callbacks/lambda_callback.h>

namespace fulmen {

void LambdaCallbackOptions::describe(Schema& schema) {
  const auto refuse = [&](const std::string& hook) {
    schema.unsupported(hook, {}, "A function can be given only in C++.");
  };
  for (const char* hook : {"setup", "teardown", "on_exception", "on_before_zero_grad",
                           "on_before_backward", "on_after_backward", "on_before_optimizer_step",
                           "on_after_optimizer_step", "on_save_checkpoint", "on_load_checkpoint"})
    refuse(hook);
  for (const std::string edge : {"_start", "_end"}) {
    for (const std::string span : {"on_fit", "on_sanity_check"}) refuse(span + edge);
    for (const std::string loop : {"on_train", "on_validation", "on_test", "on_predict"}) {
      for (const char* part : {"", "_epoch", "_batch"}) refuse((loop + part).append(edge));
    }
  }
}

// Only these four slow the step down by being there.
bool LambdaCallback::uses_hook(std::string_view name) const {
  if (name == "on_after_backward") return options_.on_after_backward != nullptr;
  if (name == "on_before_optimizer_step") return options_.on_before_optimizer_step != nullptr;
  if (name == "on_after_optimizer_step") return options_.on_after_optimizer_step != nullptr;
  return name != "on_train_batch_end" || options_.on_train_batch_end != nullptr;
}

}  // namespace fulmen
