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

/// The ranks of a run. This class is a process by itself, whose collectives do nothing. `join`
/// gives a subclass that runs them on c10d, and reports how the job fails.
class Group : public ProcessGroup {
 public:
  static Group& alone();
  /// The first call joins the job, for the rest of the process's life, and mutes all ranks but 0.
  static Group& join(const Job& job, const StrategyOptions& options, c10::Device device);
  /// The job if it has been joined, or else `alone`.
  static Group& current();

  virtual bool is_job() const { return false; }
  int64_t rank() const override { return 0; }
  int64_t size() const override { return 1; }

  Work<std::vector<std::string>> start_exchange(std::string_view /*purpose*/,
                                                std::string_view message) override {
    return {.wait = [own = std::string(message)] { return std::vector{own}; }};
  }
  /// The same as `exchange`, but only rank 0 gets the messages.
  virtual std::vector<std::string> gather(std::string_view /*purpose*/, std::string_view message) {
    return {std::string(message)};
  }
  /// Whether `own` is true on any rank.
  bool any(std::string_view purpose, bool own);
  /// Rank 0's value of `own`.
  uint64_t first(std::string_view purpose, uint64_t own);

  Work<void> all_reduce(const at::Tensor& /*tensor*/) override {
    return {.wait = [] {}};
  }
  Work<void> broadcast(const std::vector<at::Tensor>& /*tensors*/, int64_t /*root*/) override {
    return {.wait = [] {}};
  }
  Work<at::Tensor> all_gather(const at::Tensor& tensor) override {
    return {.wait = [tensor] { return tensor.unsqueeze(0); }};
  }

  /// Ends the job over this rank's error, unless another failure came first. Afterwards the console
  /// is muted exactly if another process is going to print the cause.
  virtual void report(const std::exception& /*error*/) {}
  /// See Watchdog.
  virtual void note_activity(const std::type_info* /*owner*/, std::string_view /*hook*/) {}
  virtual void set_armed(bool /*armed*/) {}

 protected:
  Group() = default;
};

}  // namespace fulmen::detail
