#pragma once

#include <fulmen/data/data_module.h>
#include <fulmen/trainer/metrics.h>

namespace fulmen::detail {

class Archive;

/// What Python's `fulmen.export` adds to an archive, in `extra/fulmen.json`.
struct Manifest {
  /// A call of `self.log`, whose value the graph returns as `output`.
  struct LoggedValue {
    std::string output;
    std::string name;
    LogOptions options;
  };
  struct Step {
    std::string program;
    std::vector<LoggedValue> logs;
  };
  struct Group {
    std::vector<std::string> parameters;
    std::optional<double> lr;
    std::optional<double> weight_decay;
  };

  /// A plain archive has one program for all stages.
  static Manifest of(Archive& archive);

  /// True for the steps of a LightningModule, which log what they like.
  bool logs_itself = false;
  std::map<Stage, Step> steps;
  std::vector<Group> groups;
};

}  // namespace fulmen::detail
