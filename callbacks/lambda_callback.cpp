#include <fulmen/callbacks/lambda_callback.h>

namespace fulmen {

void LambdaCallbackOptions::describe(Schema& schema) {
#define FULMEN_NAME(name, parameters, arguments) #name,
  for (const char* hook :
       {FULMEN_LAMBDA_HOOKS(FULMEN_NAME) "on_save_checkpoint", "on_load_checkpoint"})
    schema.unsupported(hook, {}, "A function can be given only in C++.");
#undef FULMEN_NAME
}

// Only these four slow the step down by being there.
bool LambdaCallback::uses_hook(std::string_view name) const {
  if (name == "on_after_backward") return options_.on_after_backward != nullptr;
  if (name == "on_before_optimizer_step") return options_.on_before_optimizer_step != nullptr;
  if (name == "on_after_optimizer_step") return options_.on_after_optimizer_step != nullptr;
  return name != "on_train_batch_end" || options_.on_train_batch_end != nullptr;
}

}  // namespace fulmen
