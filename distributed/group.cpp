#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <ATen/ops/zeros.h>
#include <fmt/format.h>
#include <fulmen/core/console.h>
#include <fulmen/core/profiler.h>
#include <fulmen/core/signals.h>
#include <fulmen/core/tensor_encoding.h>
#include <fulmen/core/text.h>
#include <fulmen/distributed/backends.h>
#include <fulmen/distributed/group.h>
#include <fulmen/distributed/message.h>
#include <fulmen/distributed/watchdog.h>

#include <algorithm>
#include <map>

namespace fulmen::detail {
namespace {

// An exchange starts with this many bytes from each rank, which nearly always hold all of it.
constexpr size_t kSlotBytes = 512;
// Smaller tensors are broadcast in bundles, which take a copy but few messages.
constexpr size_t kBundledBytes = size_t{256} << 10U;
constexpr std::chrono::milliseconds kWaitSlice(250);
constexpr std::chrono::milliseconds kJoinPause(10);
constexpr std::chrono::seconds kQuietJoin(10);

constexpr const char* kRemoteKey = "has_remote_rank";

Group* joined_group = nullptr;

at::Tensor padded_bytes(std::string_view bytes, size_t size) {
  at::Tensor tensor = at::zeros({static_cast<int64_t>(size)}, at::kByte);
  std::ranges::copy(bytes.substr(0, size), static_cast<char*>(tensor.data_ptr()));
  return tensor;
}

std::string slot_head(std::string_view purpose, std::string_view message) {
  return MessageWriter().text(purpose).number(message.size()).bytes();
}

// As bytes, a tensor of any type suits any back end.
at::Tensor raw_bytes(const at::Tensor& tensor) {
  return tensor.detach().contiguous().view({-1}).view(at::kByte);
}

// The group of a process that has joined a job.
class JobGroup final : public Group {
 public:
  JobGroup(Job job, const StrategyOptions& options, c10::Device device);
  ~JobGroup() override;

  bool is_job() const override { return true; }
  int64_t rank() const override { return job_.rank; }
  int64_t size() const override { return job_.size; }

  Work<std::vector<std::string>> start_exchange(std::string_view purpose,
                                                std::string_view message) override {
    return start_sharing(purpose, message, /*with_all=*/true);
  }
  std::vector<std::string> gather(std::string_view purpose, std::string_view message) override;
  Work<void> all_reduce(const at::Tensor& tensor) override;
  Work<void> broadcast(const std::vector<at::Tensor>& tensors, int64_t root) override;
  Work<at::Tensor> all_gather(const at::Tensor& tensor) override;

  void report(const std::exception& error) override;
  void note_activity(const std::type_info* owner, std::string_view hook) override {
    watchdog_->note_activity(owner, hook);
  }
  void set_armed(bool armed) override { watchdog_->set_armed(armed); }

 private:
  /// Has `start` begin a collective on the back end for this tensor.
  Work<void> begin(const at::Tensor& tensor, const auto& start) {
    throw_if_failed();
    watchdog_->count_collective();
    // NCCL's wait holds up only the GPU's stream.
    if (nccl_ && !tensor.is_cpu()) return {.wait = [work = start(*nccl_)] { work->wait(); }};
    const c10::intrusive_ptr<c10d::Work> work = start(*gloo_);
    return {[work] { return work->isCompleted(); }, [this, work] { wait_for(*work); }};
  }
  void throw_if_failed() const {
    if (const std::optional<Failure> failure = watchdog_->failure()) throw JobFailed(failure->text);
  }
  void await_ranks(c10d::Store& store);
  void wait_for(c10d::Work& work);
  Work<void> broadcast_bundle(const std::vector<at::Tensor>& bundle, int64_t root);
  Work<std::vector<std::string>> start_sharing(std::string_view purpose, std::string_view message,
                                               bool with_all);
  std::vector<std::string> finish_sharing(const at::Tensor& slots, std::string_view purpose,
                                          std::string_view message, bool with_all);

  Job job_;
  Duration timeout_;
  StorePointer hosted_;
  std::optional<Watchdog> watchdog_;
  BackendPointer gloo_;
  BackendPointer nccl_;
};

JobGroup::JobGroup(Job job, const StrategyOptions& options, c10::Device device)
    : job_(std::move(job)), timeout_(options.timeout) {
  if (job_.is_supervised) leave_interrupts_to_launcher();
  if (job_.rank == 0 && !job_.launcher_hosts_store) hosted_ = host_store(job_);
  if (hosted_ && job_.is_on_one_machine() && job_.nodes != 1) {
    note(
        fmt::format("note: MASTER_ADDR is a loopback address, so rank 0 listens at {}:{} alone. If "
                    "other ranks come by another address, give rank 0 that one too.",
                    job_.address, job_.port));
  }
  if (job_.launcher_hosts_store && !job_.is_supervised) agree_on_attempt(job_, timeout_);
  const StorePointer store = connect_to_store(job_, timeout_);
  // Node 0 may well have been told that the others meet it at localhost.
  if (!job_.is_on_one_machine()) store->set(kRemoteKey, std::string("yes"));
  watchdog_.emplace(job_, connect_to_store(job_, timeout_), options.heartbeat_timeout);
  watchdog_->set_armed(true);
  try {
    await_ranks(*store);
    const bool on_loopback = !store->check({kRemoteKey});
    gloo_ = connect_gloo(job_, store, on_loopback);
    if (device.is_cuda() && options.process_group_backend != "gloo") {
      nccl_ = connect_nccl(job_, store, on_loopback, timeout_);
      // Connecting now also has NCCL set up its exit handlers before ours, so that ours run
      // first.
      std::vector<at::Tensor> nothing = {at::zeros({1}, device)};
      nccl_->allreduce(nothing)->wait();
    }
  } catch (const std::exception& error) {
    const std::string text =
        fmt::format("rank {} could not connect: {}", job_.rank, message_of(error));
    const Failure failure = watchdog_->report({job_.rank, text});
    mute_console(job_.is_supervised);
    throw JobFailed(failure.text);
  }
  watchdog_->set_armed(false);
  mute_console(job_.rank != 0);
}

void JobGroup::await_ranks(c10d::Store& store) {
  int64_t missing = 0;
  for (std::chrono::milliseconds waited(0);; waited += kJoinPause) {
    while (missing < job_.size && store.check({pulse_key(missing)})) ++missing;
    if (missing == job_.size) return;
    throw_if_failed();
    const std::string advice =
        job_.launcher == "SLURM"
            ? " Start fulmen with srun, or set trainer.join_job to false to train alone."
            : "";
    if (waited == kQuietJoin) {
      note(fmt::format("Waiting for rank {} of {} to start.{}", missing, job_.size, advice));
    }
    if (waited >= timeout_) {
      const std::string text = fmt::format("rank {} did not join the job within {:g} s.{}", missing,
                                           timeout_.count(), advice);
      throw JobFailed(watchdog_->report({missing, text}).text);
    }
    std::this_thread::sleep_for(kJoinPause);
  }
}

void JobGroup::wait_for(c10d::Work& work) {
  const Span span("waiting for other ranks");
  for (Duration waited(0); waited < timeout_; waited += kWaitSlice) {
    // c10d throws alike for a slice that has run out and for work that has failed.
    const bool had_ended = work.isCompleted();
    try {
      work.wait(kWaitSlice);
      return;
    } catch (const std::exception& error) {
      if (had_ended) throw JobFailed(watchdog_->explain_lost_connection(message_of(error)).text);
    }
    throw_if_failed();
  }
  throw JobFailed(watchdog_->explain_timeout(timeout_).text);
}

JobGroup::~JobGroup() {
  const bool failed = watchdog_->failure().has_value();
  if (failed) {
    // Their destructors would wait for work that never ends.
    static std::array<c10d::Backend*, 2> abandoned;
    abandoned = {gloo_.release(), nccl_.release()};
  } else if (nccl_) {
    try {
      nccl_->shutdown();
    } catch (const std::exception& error) {
      warn("while closing NCCL: " + message_of(error));
    }
  }
  watchdog_.reset();
  // The others may still have to learn from the store how the job has ended.
  const Duration patience = failed ? Duration(2) : kTimeToWindDown;
  int64_t staying = 0;
  for (Duration waited(0); hosted_ && waited < patience; waited += kJoinPause) {
    while (staying < job_.size && look_up(*hosted_, pulse_key(staying)) == kLastPulse) ++staying;
    if (staying == job_.size) break;
    std::this_thread::sleep_for(kJoinPause);
  }
}

Work<std::vector<std::string>> JobGroup::start_sharing(std::string_view purpose,
                                                       std::string_view message, bool with_all) {
  const Work<at::Tensor> slots = all_gather(
      padded_bytes(slot_head(purpose, message).append(message.substr(0, kSlotBytes)), kSlotBytes));
  return {slots.is_ready, [=, this, why = std::string(purpose), own = std::string(message)] {
            return finish_sharing(slots.wait(), why, own, with_all);
          }};
}

std::vector<std::string> JobGroup::finish_sharing(const at::Tensor& slots, std::string_view purpose,
                                                  std::string_view message, bool with_all) {
  const size_t head_size = slot_head(purpose, message).size();
  std::vector<std::string> messages;
  std::vector<size_t> lengths;
  for (int64_t rank = 0; rank < size(); ++rank) {
    const std::string_view slot = bytes_of(slots).substr(rank * kSlotBytes, kSlotBytes);
    MessageReader reader(slot);
    if (const std::string other = reader.text(); other != purpose) {
      throw Error(fmt::format(
          "the ranks are out of step: rank {} is at '{}' while rank {} is at '{}'. Give all the "
          "same config, and call save_checkpoint, all_reduce and all_gather on every rank or none.",
          this->rank(), purpose, rank, other));
    }
    lengths.push_back(reader.number<size_t>());
    messages.emplace_back(slot.substr(head_size, lengths.back()));
  }
  const size_t longest = std::ranges::max(lengths);
  if (head_size + longest <= kSlotBytes) return messages;

  std::vector<at::Tensor> own = {padded_bytes(message, longest)};
  std::vector<std::vector<at::Tensor>> all;
  if (with_all) {
    all.push_back(all_gather(own.front()).wait().unbind());
  } else {
    if (rank() == 0) all.push_back(at::empty({size(), own.front().numel()}, at::kByte).unbind());
    begin(own.front(), [&](c10d::Backend& backend) { return backend.gather(all, own); }).wait();
  }
  for (size_t rank = 0; !all.empty() && rank < messages.size(); ++rank)
    messages[rank] = bytes_of(all.front()[rank]).substr(0, lengths[rank]);
  return messages;
}

std::vector<std::string> JobGroup::gather(std::string_view purpose, std::string_view message) {
  std::vector<std::string> messages = start_sharing(purpose, message, /*with_all=*/false).wait();
  if (rank() != 0) messages.clear();
  return messages;
}

Work<void> JobGroup::all_reduce(const at::Tensor& tensor) {
  std::vector<at::Tensor> values = {tensor.is_complex() ? at::view_as_real(tensor) : tensor};
  return begin(tensor, [&](c10d::Backend& backend) { return backend.allreduce(values); });
}

Work<void> JobGroup::broadcast(const std::vector<at::Tensor>& tensors, int64_t root) {
  std::vector<Work<void>> parts;
  std::map<std::pair<at::ScalarType, c10::DeviceType>, std::vector<at::Tensor>> bundles;
  for (const at::Tensor& tensor : tensors) {
    if (!tensor.defined() || tensor.layout() != at::kStrided || tensor.numel() == 0) continue;
    if (tensor.nbytes() < kBundledBytes) {
      bundles[{tensor.scalar_type(), tensor.device().type()}].push_back(tensor.detach());
    } else {
      parts.push_back(broadcast_bundle({tensor.detach()}, root));
    }
  }
  for (const auto& [kind, bundle] : bundles) parts.push_back(broadcast_bundle(bundle, root));
  return {
      [parts] { return std::ranges::all_of(parts, [](auto& part) { return part.is_ready(); }); },
      [parts] { std::ranges::for_each(parts, [](auto& part) { part.wait(); }); }};
}

Work<void> JobGroup::broadcast_bundle(const std::vector<at::Tensor>& bundle, int64_t root) {
  const bool in_place = bundle.size() == 1 && bundle.front().is_contiguous();
  std::vector<at::Tensor> flat;
  flat.reserve(bundle.size());
  for (const at::Tensor& tensor : bundle) flat.push_back(tensor.reshape({-1}));
  const at::Tensor values = in_place ? flat.front() : at::cat(flat);
  std::vector<at::Tensor> sent = {raw_bytes(values)};
  Work<void> work = begin(
      values, [&](c10d::Backend& backend) { return backend.broadcast(sent, {.rootRank = root}); });
  if (in_place || rank() == root) return work;
  return {work.is_ready, [=] {
            work.wait();
            int64_t start = 0;
            for (const at::Tensor& target : bundle) {
              copy_into(target, values.narrow(0, start, target.numel()).view(target.sizes()));
              start += target.numel();
            }
          }};
}

Work<at::Tensor> JobGroup::all_gather(const at::Tensor& tensor) {
  std::vector<int64_t> sizes = tensor.sizes().vec();
  sizes.insert(sizes.begin(), size());
  at::Tensor result = at::empty(sizes, tensor.options());
  std::vector<at::Tensor> own = {raw_bytes(tensor)};
  std::vector<std::vector<at::Tensor>> all = {raw_bytes(result).view({size(), -1}).unbind()};
  const Work<void> work =
      begin(tensor, [&](c10d::Backend& backend) { return backend.allgather(all, own); });
  return {work.is_ready, [work, result] {
            work.wait();
            return result;
          }};
}

void JobGroup::report(const std::exception& error) {
  const std::string text = fmt::format("rank {} failed: {}", rank(), message_of(error));
  const Failure failure = watchdog_->report({rank(), text, /*is_confessed=*/true});
  // Under another launcher the ranks may have separate logs, so each says why it ends.
  mute_console(job_.is_supervised && !failure.is_printed_by(rank()));
}

}  // namespace

Group& Group::alone() {
  static Group group;
  return group;
}

Group& Group::join(const Job& job, const StrategyOptions& options, c10::Device device) {
  static JobGroup group(job, options, device);
  joined_group = &group;
  return group;
}

Group& Group::current() { return joined_group != nullptr ? *joined_group : alone(); }

bool Group::any(std::string_view purpose, bool own) {
  return std::ranges::count(exchange(purpose, own ? "yes" : ""), "yes") > 0;
}

uint64_t Group::first(std::string_view purpose, uint64_t own) {
  const std::vector<std::string> all = exchange(purpose, MessageWriter().number(own).bytes());
  return MessageReader(all.front()).number<uint64_t>();
}

}  // namespace fulmen::detail
