#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/core/error.h>
#include <fulmen/distributed/job.h>
#include <fulmen/distributed/process_group.h>
#include <fulmen/distributed/strategy_options.h>

#include <functional>
#include <memory>

namespace fulmen::detail {

/// The job has ended for a cause outside this rank's own code.
class JobFailed : public Error {
 public:
  using Error::Error;
};

/// A job's ProcessGroup, on c10d. It also joins the job, and reports how it fails.
class Group final : public ProcessGroup {
 public:
  /// This process by itself.
  static Group& alone();
  /// The first call joins the job, for the rest of the process's life, and mutes all ranks but 0.
  static Group& join(const Job& job, const StrategyOptions& options, c10::Device device);
  /// The job if it has been joined, or else `alone`.
  static Group& current();

  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group() override;

  bool is_job() const { return links_ != nullptr; }
  int64_t rank() const override { return job_.rank; }
  int64_t size() const override { return job_.size; }

  Work<std::vector<std::string>> start_exchange(std::string_view purpose,
                                                std::string_view message) override;
  /// The same as `exchange`, but only rank 0 gets them.
  std::vector<std::string> gather(std::string_view purpose, std::string_view message);
  bool any(std::string_view purpose, bool own);
  /// Rank 0's.
  uint64_t first(std::string_view purpose, uint64_t own);

  Work<void> all_reduce(const at::Tensor& tensor) override;
  Work<void> broadcast(const std::vector<at::Tensor>& tensors, int64_t root) override;
  Work<at::Tensor> all_gather(const at::Tensor& tensor) override;

  /// Ends the job over this rank's error, unless another failure came first. Afterwards the console
  /// is muted exactly if another process is going to print the cause.
  void report(const std::exception& error);
  /// See Watchdog.
  void note_activity(const std::type_info* owner, std::string_view hook);
  void set_armed(bool armed);

 private:
  class Links;

  Group();
  Group(const Job& job, const StrategyOptions& options, c10::Device device);
  Work<void> broadcast_bundle(const std::vector<at::Tensor>& bundle, int64_t root);
  Work<std::vector<std::string>> start_sharing(std::string_view purpose, std::string_view message,
                                               bool with_all);
  std::vector<std::string> finish_sharing(const at::Tensor& slots, std::string_view purpose,
                                          std::string_view message, bool with_all);

  Job job_;
  std::unique_ptr<Links> links_;
};

}  // namespace fulmen::detail
