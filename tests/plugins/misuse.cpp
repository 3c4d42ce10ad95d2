// Each block must fail to compile; tests/CMakeLists.txt holds the error that each is to give.
// With none of them switched on, the file compiles.
#include <fulmen/plugins/native_amp.h>
#include <fulmen/trainer/callback.h>

#include <utility>

namespace fulmen::test {

struct Misuse : Callback {
  void on_before_optimizer_step(Context& context, Gradients& gradients) override {
    gradients.clip_by_norm(context.loss_scale());
#if defined(MAKE_GRADIENTS)
    Gradients own(std::vector<detail::NamedParameter>{}, 0, {});
#elif defined(COPY_GRADIENTS)
    Gradients copy = gradients;
#elif defined(MOVE_GRADIENTS)
    Gradients moved = std::move(gradients);
#elif defined(STEP_GRADIENTS)
    gradients.step();
#elif defined(REACH_OPTIMIZER)
    context.optimizer().step();
#elif defined(STEP_PLUGIN)
    context.options().plugins.front()->step();
#endif
  }
};

}  // namespace fulmen::test
