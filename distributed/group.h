#pragma once

#include <ATen/core/Tensor.h>
#include <fulmen/core/error.h>
#include <fulmen/distributed/job.h>
#include <fulmen/distributed/strategy_options.h>

#include <functional>
#include <memory>

namespace fulmen::detail {

/// The job has ended for a cause outside this rank's own code.
class JobFailed : public Error {
 public:
  using Error::Error;
};

/// A collective that is under way.
template <class Result>
struct Underway {
  std::function<bool()> is_ready = [] { return true; };
  /// Call it once.
  std::function<Result()> wait;
};

/// The ranks that train together. Every rank must make the same calls in the same order; each call
/// throws JobFailed once a rank has died, stalled or failed.
class Group {
 public:
  /// This process by itself.
  static Group& alone();
  /// The first call joins the job, for the rest of the process's life, and mutes all ranks but 0.
  static Group& join(const Job& job, const StrategyOptions& options, c10::Device device);
  /// The job if it has been joined, or else `alone`.
  static Group& current();

  Group(const Group&) = delete;
  Group& operator=(const Group&) = delete;
  ~Group();

  bool is_job() const { return links_ != nullptr; }
  int64_t rank() const { return job_.rank; }
  int64_t size() const { return job_.size; }

  /// Every rank's message, by rank. It goes between the hosts, and so waits for no GPU. Throws if
  /// the ranks give different purposes, rather than mixing up their bytes.
  std::vector<std::string> exchange(std::string_view purpose, std::string_view message = "");
  /// Make no other call until it has been waited for.
  Underway<std::vector<std::string>> start_exchange(std::string_view purpose,
                                                    std::string_view message);
  /// The same as `exchange`, but only rank 0 gets them.
  std::vector<std::string> gather(std::string_view purpose, std::string_view message);
  bool any(std::string_view purpose, bool own);
  /// Rank 0's.
  uint64_t first(std::string_view purpose, uint64_t own);

  // These trust that the ranks' tensors match, so call them only after an exchange.
  /// Starts to sum the tensor over all ranks, in place. Call the result before using it.
  std::function<void()> start_sum(const at::Tensor& tensor);
  /// Gives the tensors the values of rank 0's.
  void broadcast(const std::vector<at::Tensor>& tensors);
  /// Every rank's tensor, along a new first dimension.
  at::Tensor stacked(const at::Tensor& tensor);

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
  Underway<at::Tensor> start_stacking(const at::Tensor& tensor);
  Underway<std::vector<std::string>> start_sharing(std::string_view purpose,
                                                   std::string_view message, bool with_all);
  std::vector<std::string> finish_sharing(const at::Tensor& slots, std::string_view purpose,
                                          std::string_view message, bool with_all);

  Job job_;
  std::unique_ptr<Links> links_;
};

}  // namespace fulmen::detail
