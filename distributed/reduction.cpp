#include <ATen/ops/empty.h>
#include <c10/core/GradMode.h>
#include <fulmen/core/error.h>
#include <fulmen/core/profiler.h>
#include <fulmen/distributed/message.h>
#include <fulmen/distributed/reduction.h>
#include <fulmen/precision/kernels.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>

namespace fulmen::detail {
namespace {

constexpr double kMebibyte = 1 << 20;
// In values. A GPU's kernels are slower on a tensor that does not start at such a multiple.
constexpr int64_t kAlignment = 8;

at::ScalarType sum_type(const at::Tensor& parameter) {
  return c10::promoteTypes(parameter.scalar_type(), at::kFloat);
}

int64_t aligned_size(const at::Tensor& parameter) {
  return (parameter.numel() + kAlignment - 1) / kAlignment * kAlignment;
}

std::string as_bits(const std::vector<at::Tensor>& parameters, const auto& holds) {
  std::string bits((parameters.size() + 7) / 8, '\0');
  for (size_t index = 0; index < parameters.size(); ++index) {
    if (holds(parameters[index])) bits[index / 8] |= static_cast<char>(1U << (index % 8));
  }
  return bits;
}

void add_bits(std::vector<bool>& flags, const std::string& bits) {
  for (size_t index = 0; index < flags.size(); ++index) {
    if ((static_cast<unsigned char>(bits.at(index / 8)) >> (index % 8) & 1U) != 0)
      flags[index] = true;
  }
}

}  // namespace

class Reduction::Hook : public torch::autograd::PostAccumulateGradHook {
 public:
  Hook(Reduction& reduction, size_t parameter) : reduction_(reduction), parameter_(parameter) {}
  void operator()(const at::Tensor& /*tensor*/) override { reduction_.on_gradient(parameter_); }

 private:
  Reduction& reduction_;
  size_t parameter_;
};

Reduction::Reduction(ProcessGroup& group, StrategyOptions options,
                     std::vector<at::Tensor> parameters, GradientWeight& weight)
    : group_(group),
      options_(std::move(options)),
      parameters_(std::move(parameters)),
      weight_(weight),
      arrived_(parameters_.size()),
      has_left_(parameters_.size()) {
  MessageWriter message;
  message.text(weight.message()).number(parameters_.size());
  message.text(as_bits(parameters_, [](const at::Tensor& parameter) {
    return parameter.requires_grad() || parameter.grad().defined();
  }));
  agreement_ = group.start_exchange("the sum of gradients", message.bytes());
}

void Reduction::await_agreement() {
  if (!agreement_) return;
  std::vector<std::string> weights;
  std::vector<bool> trainable(parameters_.size());
  for (const std::string& bytes : std::exchange(agreement_, std::nullopt)->wait()) {
    MessageReader reader(bytes);
    weights.push_back(reader.text());
    if (reader.number<size_t>() != parameters_.size())
      throw Error("the ranks step optimizers with different parameters. Step alike on every rank.");
    add_bits(trainable, reader.text());
  }
  weight_.receive(weights);
  plan_buckets(trainable);
}

Reduction::~Reduction() { stop_following(); }

void Reduction::plan_buckets(const std::vector<bool>& trainable) {
  const auto is_full = [&](const Bucket& bucket) {
    // A small first one gets the network going early.
    const double cap = std::min(options_.bucket_cap_mb, buckets_.size() == 1 ? 1 : HUGE_VAL);
    return static_cast<double>(bucket.bytes) >= cap * kMebibyte;
  };
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const at::Tensor& parameter = parameters_[index];
    if (!trainable[index] || parameter.numel() == 0) continue;
    const at::Tensor* last = buckets_.empty() ? nullptr : &parameters_[buckets_.back().members[0]];
    if (last == nullptr || is_full(buckets_.back()) || sum_type(*last) != sum_type(parameter) ||
        last->device() != parameter.device())
      buckets_.emplace_back();
    buckets_.back().members.push_back(index);
    buckets_.back().bytes += aligned_size(parameter) * c10::elementSize(sum_type(parameter));
  }
}

void Reduction::follow_backward() {
  for (size_t index = 0; index < parameters_.size(); ++index) {
    const at::Tensor& parameter = parameters_[index];
    // There is room for one hook. If the user has taken it, the bucket waits for the end.
    if (!parameter.requires_grad() || torch::autograd::impl::post_acc_grad_hooks(parameter))
      continue;
    torch::autograd::impl::set_post_acc_grad_hooks(parameter, std::make_unique<Hook>(*this, index));
    followed_.push_back(index);
  }
}

void Reduction::stop_following() {
  for (const size_t index : std::exchange(followed_, {}))
    torch::autograd::impl::set_post_acc_grad_hooks(parameters_[index], nullptr);
}

void Reduction::on_gradient(size_t parameter) {
  const std::scoped_lock lock(mutex_);
  // A nested backward pass, as for recomputed activations, can add to a gradient that was sent.
  if (has_left_[parameter]) sent_too_early_ = true;
  arrived_[parameter] = true;
  // A rank that is ahead of the others goes on with its backward pass, and sends later.
  if (agreement_ && !agreement_->is_ready()) return;
  await_agreement();
  // Buckets are sent in order, since gradients may arrive in another order on each rank.
  while (sent_ < buckets_.size() && is_complete(buckets_[sent_])) send(buckets_[sent_++]);
}

bool Reduction::is_complete(const Bucket& bucket) const {
  // The last member is the likeliest to be missing, so it is checked first.
  return std::all_of(bucket.members.rbegin(), bucket.members.rend(), [this](size_t index) {
    return arrived_[index] || !parameters_[index].requires_grad();
  });
}

void Reduction::send(Bucket& bucket) {
  const Span span("sending gradients");
  const c10::AutoGradMode no_grad(false);
  const at::Tensor& first = parameters_[bucket.members.front()];
  const at::ScalarType type = sum_type(first);
  bucket.values = at::empty({static_cast<int64_t>(bucket.bytes / c10::elementSize(type))},
                            first.options().dtype(type));
  bucket.views.clear();
  std::vector<at::Tensor> targets;
  std::vector<at::Tensor> gradients;
  int64_t start = 0;
  int64_t filled = 0;
  for (const size_t index : bucket.members) {
    const at::Tensor& parameter = parameters_[index];
    // Laid out as its parameter is, which the update needs.
    bucket.views.push_back(
        parameter.is_non_overlapping_and_dense()
            ? bucket.values.as_strided(parameter.sizes(), parameter.strides(), start)
            : bucket.values.narrow(0, start, parameter.numel()).view(parameter.sizes()));
    start += aligned_size(parameter);
    has_left_[index] = true;
    if (!parameter.grad().defined()) continue;
    filled += parameter.numel();
    targets.push_back(bucket.views.back());
    const at::Tensor& gradient = parameter.grad();
    gradients.push_back(gradient.is_sparse() ? gradient.to(type).to_dense() : gradient);
  }
  if (filled < start) bucket.values.zero_();
  copy_all(targets, gradients);
  if (weight_.factor() != 1) bucket.values.mul_(weight_.factor());
  bucket.sent = bucket.values;
  if (options_.ddp_comm_hook && !bucket.values.is_complex()) {
    bucket.sent = bucket.values.to(options_.ddp_comm_hook == "fp16_compress_hook" ? at::kHalf
                                                                                  : at::kBFloat16);
  }
  bucket.wait = group_.all_reduce(bucket.sent).wait;
}

void Reduction::send_rest() {
  stop_following();
  await_agreement();
  while (sent_ < buckets_.size()) send(buckets_[sent_++]);
}

void Reduction::finish() {
  const Span span("reducing gradients");
  send_rest();
  if (buckets_.empty()) return;

  MessageWriter message;
  message.number(sent_too_early_).text(as_bits(parameters_, [](const at::Tensor& parameter) {
    return parameter.grad().defined();
  }));
  bool again = false;
  std::vector<bool> used(parameters_.size());
  for (const std::string& bytes : group_.exchange("the end of backward", message.bytes())) {
    MessageReader reader(bytes);
    again = reader.number<bool>() || again;
    add_bits(used, reader.text());
  }
  if (again) {
    for (const Bucket& bucket : buckets_) bucket.wait();
    sent_ = 0;
    send_rest();
  }

  const c10::AutoGradMode no_grad(false);
  for (Bucket& bucket : buckets_) {
    bucket.wait();
    if (!bucket.sent.is_same(bucket.values)) bucket.values.copy_(bucket.sent);
    for (size_t member = 0; member < bucket.members.size(); ++member) {
      const size_t index = bucket.members[member];
      if (used[index]) parameters_[index].mutable_grad() = bucket.views[member];
    }
  }
}

}  // namespace fulmen::detail
