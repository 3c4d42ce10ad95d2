#pragma once

#include <fulmen/trainer/callback.h>

// Every hook: its name, who hears it, and whether the ranks meet there.
namespace fulmen::detail {

enum class Sync : uint8_t {
  none,
  /// The ranks pool their logs ahead of the callbacks that save, which must all see the same.
  before_savers,
  /// That, and afterwards nothing is left pending. Too slow for a hook of every batch.
  flush,
};

/// Of the usual order, which is the callbacks, then the module, then the callbacks that save.
enum class Audience : uint8_t { all, all_but_monitors, monitors };

template <class Owner, class... Parameters>
struct Hook {
  std::string_view name;
  void (Owner::*function)(Context&, Parameters...);
  Sync sync;
  Audience audience;
};

template <class Owner, class... Parameters>
constexpr Hook<Owner, Parameters...> make_hook(std::string_view name,
                                               void (Owner::*function)(Context&, Parameters...),
                                               Sync sync, Audience audience = Audience::all) {
  return {name, function, sync, audience};
}

#define FULMEN_HOOK(function, ...) make_hook(#function, &Callback::function, __VA_ARGS__)

inline constexpr auto kSetup = FULMEN_HOOK(setup, Sync::none);
inline constexpr auto kTeardown = FULMEN_HOOK(teardown, Sync::none);
inline constexpr auto kException = FULMEN_HOOK(on_exception, Sync::none);
inline constexpr auto kLoadCheckpoint = FULMEN_HOOK(on_load_checkpoint, Sync::none);

inline constexpr auto kFitStart = FULMEN_HOOK(on_fit_start, Sync::flush);
inline constexpr auto kSanityCheckStart = FULMEN_HOOK(on_sanity_check_start, Sync::none);
inline constexpr auto kSanityCheckEnd = FULMEN_HOOK(on_sanity_check_end, Sync::flush);
inline constexpr auto kTrainStart = FULMEN_HOOK(on_train_start, Sync::flush);
inline constexpr auto kTrainEpochStart = FULMEN_HOOK(on_train_epoch_start, Sync::flush);
inline constexpr auto kTrainBatchStart = FULMEN_HOOK(on_train_batch_start, Sync::none);
inline constexpr auto kBeforeZeroGrad = FULMEN_HOOK(on_before_zero_grad, Sync::none);
inline constexpr auto kBeforeBackward = FULMEN_HOOK(on_before_backward, Sync::none);
inline constexpr auto kAfterBackward = FULMEN_HOOK(on_after_backward, Sync::none);
inline constexpr auto kBeforeOptimizerStep = FULMEN_HOOK(on_before_optimizer_step, Sync::none);
inline constexpr auto kAfterOptimizerStep = FULMEN_HOOK(on_after_optimizer_step, Sync::none);
inline constexpr auto kTrainBatchEnd = FULMEN_HOOK(on_train_batch_end, Sync::before_savers);
// Callbacks that act on an epoch's metrics hear of its end last, once those are complete.
inline constexpr auto kTrainEpochEnd =
    FULMEN_HOOK(on_train_epoch_end, Sync::flush, Audience::all_but_monitors);
inline constexpr auto kTrainEpochEndForMonitors =
    FULMEN_HOOK(on_train_epoch_end, Sync::flush, Audience::monitors);
inline constexpr auto kTrainEnd = FULMEN_HOOK(on_train_end, Sync::flush);
inline constexpr auto kFitEnd = FULMEN_HOOK(on_fit_end, Sync::flush);

/// Validation and test differ only in these.
struct EvaluationHooks {
  Hook<Hooks> start, epoch_start;
  Hook<Hooks, const Batch&, int64_t> batch_start, batch_end;
  Hook<Hooks> epoch_end, end;
};
inline constexpr EvaluationHooks kValidation = {
    FULMEN_HOOK(on_validation_start, Sync::flush),
    FULMEN_HOOK(on_validation_epoch_start, Sync::flush),
    FULMEN_HOOK(on_validation_batch_start, Sync::none),
    FULMEN_HOOK(on_validation_batch_end, Sync::before_savers),
    FULMEN_HOOK(on_validation_epoch_end, Sync::flush),
    FULMEN_HOOK(on_validation_end, Sync::flush)};
inline constexpr EvaluationHooks kTest = {FULMEN_HOOK(on_test_start, Sync::flush),
                                          FULMEN_HOOK(on_test_epoch_start, Sync::flush),
                                          FULMEN_HOOK(on_test_batch_start, Sync::none),
                                          FULMEN_HOOK(on_test_batch_end, Sync::before_savers),
                                          FULMEN_HOOK(on_test_epoch_end, Sync::flush),
                                          FULMEN_HOOK(on_test_end, Sync::flush)};
inline constexpr auto kAfterEvaluation = FULMEN_HOOK(after_evaluation, Sync::none);

inline constexpr auto kPredictStart = FULMEN_HOOK(on_predict_start, Sync::flush);
inline constexpr auto kPredictEpochStart = FULMEN_HOOK(on_predict_epoch_start, Sync::flush);
inline constexpr auto kPredictBatchStart = FULMEN_HOOK(on_predict_batch_start, Sync::none);
inline constexpr auto kPredictBatchEnd = FULMEN_HOOK(on_predict_batch_end, Sync::none);
inline constexpr auto kPredictEpochEnd = FULMEN_HOOK(on_predict_epoch_end, Sync::flush);
inline constexpr auto kPredictEnd = FULMEN_HOOK(on_predict_end, Sync::flush);

#undef FULMEN_HOOK

}  // namespace fulmen::detail
