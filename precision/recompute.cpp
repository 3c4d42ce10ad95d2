#include <ATen/CPUGeneratorImpl.h>
#include <ATen/ThreadLocalState.h>
#include <c10/util/ScopeExit.h>
#include <fulmen/backend/engine.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/error.h>
#include <fulmen/core/random.h>
#include <fulmen/precision/forward_watch.h>
#include <fulmen/precision/recompute.h>

namespace fulmen::detail {
namespace {

namespace autograd = torch::autograd;

// One tensor that autograd saves. The node that saves it owns this, and frees it after its turn.
struct SavedSlot {
  std::vector<int64_t> sizes;
  at::Tensor tensor;
  int64_t version = 0;
};

[[noreturn]] void refuse_other_path() {
  throw Error(
      "a recomputed function did something else the second time. Let it depend only on its "
      "inputs, its module and LibTorch's random numbers.");
}

class Refill final : public autograd::SavedVariableHooks {
 public:
  explicit Refill(std::shared_ptr<SavedSlot> slot) : slot_(std::move(slot)) {}

  void call_pack_hook(const at::Tensor& tensor) override {
    tensor_ = tensor.tensor_data();
    if (!slot_) return;
    if (tensor.sizes() != slot_->sizes) refuse_other_path();
    slot_->tensor = tensor_;
    slot_->version = tensor_._version();
  }
  at::Tensor call_unpack_hook() override { return tensor_; }

 private:
  std::shared_ptr<SavedSlot> slot_;
  at::Tensor tensor_;
};

struct Segment {
  void recompute() const {
    for (const auto& [input, version] : inputs) {
      if (input._version() == version) continue;
      throw Error(
          "an input or a weight of a recomputed function was changed in place before the backward "
          "pass. Change a clone of it, or do not recompute that part.");
    }
    // A GPU's backward pass runs on one of autograd's threads, which has no generator of its own.
    const OwnGenerator own(at::detail::createCPUGenerator());
    const State random_now = random_state(device);
    std::vector<at::Tensor> buffers_now;
    const auto put_back = c10::make_scope_exit([&] {
      restore_random_state(random_now, device);
      // In reverse, since a tied buffer is listed twice.
      for (size_t index = buffers_now.size(); index-- > 0;)
        buffers[index].first.set_data(buffers_now[index]);
    });
    restore_random_state(random, device);
    for (const auto& [buffer, earlier] : buffers) {
      buffers_now.push_back(buffer.variable_data());
      buffer.set_data(earlier.clone());
    }
    const auto scope = open_scope ? std::optional(open_scope()) : std::nullopt;
    const at::ThreadLocalStateGuard as_it_was(thread_state);
    ForwardScope in_same_types(device);
    if (bookmark) bookmark(in_same_types);
    size_t next = 0;
    const Assignment refilling(saved_hooks_factory(), [&]() -> SavedHooks {
      if (next == slots.size()) refuse_other_path();
      return std::make_unique<Refill>(slots[next++].lock());
    });
    again();
    if (next != slots.size()) refuse_other_path();
  }

  std::function<void()> again;
  std::function<ForwardScope()> open_scope = forward_scope_opener();
  std::function<void(ForwardScope&)> bookmark;
  at::ThreadLocalState thread_state;
  c10::Device device = c10::kCPU;
  State random;
  std::vector<std::pair<at::Tensor, int64_t>> inputs;
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers;
  std::vector<std::weak_ptr<SavedSlot>> slots;
};

class Drop final : public autograd::SavedVariableHooks {
 public:
  explicit Drop(std::shared_ptr<Segment> segment) : segment_(std::move(segment)) {
    segment_->slots.push_back(slot_);
  }

  void call_pack_hook(const at::Tensor& tensor) override { slot_->sizes = tensor.sizes().vec(); }
  at::Tensor call_unpack_hook() override {
    if (!slot_->tensor.defined()) segment_->recompute();
    if (!slot_->tensor.defined()) refuse_other_path();
    // Autograd leaves this check out for a tensor with hooks.
    if (slot_->tensor._version() != slot_->version) {
      throw Error(
          "a recomputed function changes in place a tensor that the backward pass needs. Use the "
          "operation's form that makes a new tensor.");
    }
    return slot_->tensor;
  }

 private:
  std::shared_ptr<Segment> segment_;
  std::shared_ptr<SavedSlot> slot_ = std::make_shared<SavedSlot>();
};

}  // namespace

std::function<ForwardScope()>& forward_scope_opener() {
  thread_local std::function<ForwardScope()> opener;
  return opener;
}

RecomputedModules*& recomputed_modules() {
  thread_local RecomputedModules* modules = nullptr;
  return modules;
}

bool claim_recomputation(const torch::nn::Module& module) {
  RecomputedModules* modules = recomputed_modules();
  if (modules == nullptr || !modules->contains(&module)) return false;
  modules->at(&module) = true;
  return c10::GradMode::is_enabled();
}

void run_and_recompute(c10::function_ref<void()> first, std::function<void()> again,
                       const std::vector<at::Tensor>& inputs,
                       const std::vector<at::Tensor>& buffers) {
  const auto segment = std::make_shared<Segment>();
  segment->again = std::move(again);
  for (const at::Tensor& input : inputs) {
    if (!input.defined()) continue;
    segment->inputs.emplace_back(input, input._version());
    if (!input.is_cpu()) segment->device = input.device();
  }
  for (const at::Tensor& buffer : buffers) {
    if (buffer.defined()) segment->buffers.emplace_back(buffer, buffer.detach().clone());
  }
  if (ForwardWatch* watch = ForwardWatch::active()) segment->bookmark = watch->bookmark();
  segment->random = random_state(segment->device);
  const Assignment dropping(saved_hooks_factory(),
                            [&]() -> SavedHooks { return std::make_unique<Drop>(segment); });
  first();
}

}  // namespace fulmen::detail
