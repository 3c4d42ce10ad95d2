#pragma once

// All that a program with its own modules and callbacks usually needs.
#include <fulmen/backend/kernels/linear_cross_entropy.h>
#include <fulmen/callbacks/early_stopping.h>
#include <fulmen/callbacks/model_checkpoint.h>
#include <fulmen/cli/app.h>
#include <fulmen/cli/predictor.h>
#include <fulmen/core/console.h>
#include <fulmen/core/random.h>
#include <fulmen/models/exported/exported_network.h>
#include <fulmen/optim/adam.h>
#include <fulmen/optim/adam_8bit.h>
#include <fulmen/optim/plateau.h>
#include <fulmen/optim/rmsprop.h>
#include <fulmen/optim/schedules.h>
#include <fulmen/optim/schedules_cyclic.h>
#include <fulmen/optim/sgd.h>
#include <fulmen/precision/custom_function.h>
#include <fulmen/precision/recompute.h>
#include <fulmen/trainer/manual_module.h>
#include <fulmen/trainer/trainer.h>
#include <fulmen/trainer/weights.h>
