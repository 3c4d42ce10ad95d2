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

}  // namespace fulmen
