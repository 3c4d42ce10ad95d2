#pragma once

#include <fulmen/core/assignment.h>
#include <fulmen/distributed/sync_batch_norm.h>
#include <fulmen/plugins/step/plugin_connector.h>
#include <fulmen/trainer/hooks/dispatcher.h>
#include <fulmen/trainer/readers/batch_reader.h>

namespace fulmen::detail {

/// Brings batches to the module's device and precision, and runs the module's steps on them.
class ModuleRunner {
 public:
  /// `sync_batch_norm` is null unless the ranks share batch norm's statistics.
  ModuleRunner(Module& module, c10::Device device, Dispatcher& hooks, PluginConnector& precision,
               SyncBatchNorm* sync_batch_norm)
      : module_(module),
        device_(device),
        hooks_(hooks),
        precision_(precision),
        sync_batch_norm_(sync_batch_norm) {}

  Module& module() const { return module_; }
  c10::Device device() const { return device_; }
  Diagnosis& diagnosis() const { return precision_.diagnosis(); }

  /// The reader's next batch, as the module is to see it.
  std::optional<BatchItem> next_batch(BatchReader& reader);
  Batch prepared(const Batch& batch) const;
  /// The file that the latest batch came from, or "".
  const std::string& source() const { return source_; }

  /// Runs the module's step of this name, in the precision's scope.
  void forward(std::string_view step, const auto& code) {
    hooks_.invoke(module_, {step, /*is_step=*/true}, [&] {
      const ForwardScope scope = precision_.enter_forward(device_);
      code();
    });
  }

  /// The item's batch. Nothing for a dummy batch, unless the other ranks need this one to run it.
  std::optional<Batch> training_batch(const BatchItem& item) const;
  /// While the result lives, the ranks share batch norm's statistics. Nothing if they never do.
  std::optional<Assignment<std::optional<bool>>> sync_batch_norm(bool has_samples) const;

  /// After an evaluation's batch: its first NaN, and where the step has made values that are not
  /// finite.
  std::array<std::string, 2> suspects_in(const BatchItem& item) const;

  /// As `Context::forward_training_data`.
  void forward_epoch(BatchReader& reader, int64_t epoch);

 private:
  Module& module_;
  c10::Device device_;
  Dispatcher& hooks_;
  PluginConnector& precision_;
  SyncBatchNorm* sync_batch_norm_;
  std::string source_;
  const Dataset* source_dataset_ = nullptr;
};

}  // namespace fulmen::detail
