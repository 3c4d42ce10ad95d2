#pragma once

#include <fulmen/data/data_module.h>
#include <fulmen/metrics/metric.h>
#include <fulmen/models/exported/generation_config.h>
#include <fulmen/models/exported/pretrained_base.h>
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
    /// The result that is its `batch_size`, if any.
    std::string weight;
    /// If set, `output` names the predictions, and `target` the result they are compared with.
    std::shared_ptr<const Metric> metric;
    std::string target;
    /// For a metric that fulmen lacks: the program that turns the sum of `output` into its value.
    std::string metric_program;
  };
  struct Step {
    std::string program;
    std::vector<LoggedValue> logs;
    /// The dimensions in which a size of 1 would make Python take another branch than the graph.
    std::vector<size_t> dims_above_one;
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
  bool is_encoder_decoder = false;
  std::map<Stage, Step> steps;
  /// The stages that also have a program for packed rows. See packing.h.
  std::map<Stage, std::string> packed;
  /// Set if the archive has the programs "start" and "next". See generation.h.
  std::optional<GenerationConfig> generation;
  std::vector<Group> groups;
  /// What each output of a classifier means, if it says.
  std::vector<std::string> classes;
  /// The arguments of `forward` that the example batch did not have.
  std::vector<std::string> omitted_inputs;
  PretrainedBase pretrained;
};

}  // namespace fulmen::detail
