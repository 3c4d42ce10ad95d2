#include <c10/core/InferenceMode.h>
#include <fulmen/core/console.h>
#include <fulmen/trainer/run/prediction_session.h>

namespace fulmen::detail {

PredictionSession::PredictionSession(const TrainerOptions& options, Module& module,
                                     DataModule& data, const RunOptions& call,
                                     FoundCheckpoint checkpoint)
    : parts_(make_parts(options)), run_(*parts_, module, data, Stage::predict, call) {
  run_.within([&] {
    run_.loader.start_from(std::move(checkpoint));
    run_.set_up();
    // The first forward pass would do it, but weights can be shared only once they are final.
    run_.model.masters().frozen().update();
    module.eval();
    const c10::NoGradGuard no_grad;
    run_.hooks.call(kPredictStart);
    run_.hooks.call(kPredictEpochStart);
  });
}

PredictionSession::~PredictionSession() {
  try {
    run_.within([this] {
      run_.hooks.call(kPredictEpochEnd);
      run_.hooks.call(kPredictEnd);
      run_.tear_down();
    });
  } catch (const std::exception& error) {
    warn("a Predictor could not be wound down: " + message_of(error));
  }
}

Batch PredictionSession::predict(const Batch& batch) {
  // The module may keep tensors from one call to the next, whatever mode the caller is in.
  const c10::InferenceMode ordinary_tensors(false);
  const c10::NoGradGuard no_grad;
  const ForwardScope scope = run_.enter();
  return on_cpu(run_.evaluation.predict_batch(run_.runner.prepared(batch), batches_++));
}

}  // namespace fulmen::detail
