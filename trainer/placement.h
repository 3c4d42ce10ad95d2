#pragma once

#include <fulmen/distributed/group.h>
#include <fulmen/trainer/trainer_options.h>

// What `accelerator`, `devices` and `num_nodes` come to. Both functions throw OptionError where
// those ask for what the machine or the job does not have.
namespace fulmen::detail {

/// How many workers this process has to start in its place. 0 if it is to do the work itself.
int64_t workers_to_launch(const TrainerOptions& options);

struct Placement {
  c10::Device device;
  Group* group;
};

/// Picks this process's device, and joins its job if it is in one.
Placement place(const TrainerOptions& options);

}  // namespace fulmen::detail
