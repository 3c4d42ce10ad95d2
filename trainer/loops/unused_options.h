#pragma once

#include <fulmen/trainer/context.h>

// Says which of the trainer's options will have no effect on this fit.
namespace fulmen::detail {

class FitPlan;

/// Once the optimizers are built.
void warn_of_unused_options(const Context& context, const FitPlan& plan);

/// Before any hook, since one that calls `eval` means it.
void check_evaluation_mode(const Module& module);

}  // namespace fulmen::detail
