#include "simulated_gpu/timeline.h"

#include <torch/csrc/autograd/graph_task.h>

#include <cstring>

#include "simulated_gpu/runtime.h"

namespace fulmen::simulated {

Timeline& Timeline::instance() { return forever<Timeline>(); }

void Timeline::queue_kernel() {
  const std::scoped_lock lock(mutex_);
  last_kernel_ = ++last_;
  if (torch::autograd::get_current_graph_task_id() != -1) last_of_backward_ = last_;
}

void Timeline::queue_copy(const at::Tensor& host, bool is_download) {
  const std::scoped_lock lock(mutex_);
  const auto* bytes = static_cast<const char*>(host.const_data_ptr());
  copies_.push_back({++last_, host, std::string(bytes, host.nbytes()), is_download});
  if (is_download) std::memset(host.data_ptr(), 0xff, host.nbytes());
}

int64_t Timeline::record_event() {
  const std::scoped_lock lock(mutex_);
  return last_;
}

void Timeline::complete(int64_t event) {
  const std::scoped_lock lock(mutex_);
  completed_ = std::max(completed_, event);
  while (!copies_.empty() && copies_.front().place <= event) {
    const Copy copy = std::move(copies_.front());
    copies_.pop_front();
    if (copy.is_download)
      copy.bytes.copy(static_cast<char*>(copy.host.data_ptr()), copy.bytes.size());
    TORCH_CHECK(std::memcmp(copy.host.const_data_ptr(), copy.bytes.data(), copy.bytes.size()) == 0,
                "simulated GPU: pinned memory was changed while it was being uploaded");
  }
}

void Timeline::count_wait(std::string_view cause) {
  ++waits_.total;
  ++waits_.by_place[c10::str(cause, spans_.empty() ? "" : " in ",
                             spans_.empty() ? "" : spans_.back())];
}

void Timeline::wait_for_all(std::string_view cause) {
  const std::scoped_lock lock(mutex_);
  count_wait(cause);
  complete(last_);
}

void Timeline::wait_for_event(int64_t event) {
  const std::scoped_lock lock(mutex_);
  if (event > completed_ && event >= (is_evaluating_ ? last_kernel_ : last_of_backward_))
    count_wait("an early read");
  complete(event);
}

void Timeline::enter(std::string_view span) {
  const std::scoped_lock lock(mutex_);
  spans_.push_back(span);
  if (span == "training_step" || span == "manual_step") is_evaluating_ = false;
  if (span == "validation_step" || span == "test_step") is_evaluating_ = true;
  if (span != "backward") return;
  if (const auto before = std::exchange(total_at_backward_, waits_.total))
    ++waits_.steps_by_count[waits_.total - *before];
}

void Timeline::leave() {
  const std::scoped_lock lock(mutex_);
  spans_.pop_back();
}

Timeline::Waits Timeline::waits() const {
  const std::scoped_lock lock(mutex_);
  return waits_;
}

int64_t Timeline::wait_count() const {
  const std::scoped_lock lock(mutex_);
  return waits_.total;
}

}  // namespace fulmen::simulated
