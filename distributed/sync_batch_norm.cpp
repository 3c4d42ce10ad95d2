#include <ATen/ATen.h>
#include <fmt/format.h>
#include <fulmen/backend/dispatch.h>
#include <fulmen/core/assignment.h>
#include <fulmen/core/error.h>
#include <fulmen/distributed/message.h>
#include <fulmen/distributed/sync_batch_norm.h>
#include <torch/csrc/autograd/custom_function.h>

namespace fulmen::detail {
namespace {

using torch::autograd::AutogradContext;
using torch::autograd::variable_list;

thread_local const SyncBatchNorm* active_sync = nullptr;

// The layout of the operands that all of batch norm's operators start with.
struct NormOperands {
  at::Tensor input, weight, bias, running_mean, running_var;
  double momentum;
  double epsilon;
};

// For each channel, over all ranks.
struct Statistics {
  at::Tensor mean;
  at::Tensor variance;
  int64_t count = 0;
};

std::vector<int64_t> all_but_channels(const at::Tensor& input) {
  std::vector<int64_t> dims = {0};
  for (int64_t dim = 2; dim < input.dim(); ++dim) dims.push_back(dim);
  return dims;
}

at::Tensor along_channels(const at::Tensor& values, const at::Tensor& input) {
  std::vector<int64_t> shape(input.dim(), 1);
  shape[1] = -1;
  return values.view(shape);
}

at::Tensor at_least_float32(const at::Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

// The counts go between the hosts, which also notices a rank that is at another layer.
std::vector<std::string> meet(ProcessGroup& group, std::string_view pass, const at::Tensor& input,
                              std::string_view message = "") {
  try {
    return group.exchange(
        fmt::format("the {} pass of a batch norm of {} channels", pass, input.size(1)), message);
  } catch (const Error& error) {
    if (typeid(error) != typeid(Error)) throw;
    throw Error(fmt::format(
        "{} Under trainer.sync_batchnorm, all ranks must also run the same layers: to pass a batch "
        "over, return its loss with a weight of 0.",
        error.what()));
  }
}

Statistics statistics_of(const at::Tensor& input, const SyncBatchNorm& sync) {
  const int64_t own_count = sync.has_samples == true ? input.numel() / input.size(1) : 0;
  const std::vector<std::string> messages =
      meet(sync.group, "forward", input, MessageWriter().number(own_count).bytes());
  const auto [variance, mean] =
      at::var_mean(at_least_float32(input.detach()), all_but_channels(input),
                   /*unbiased=*/false);
  const at::Tensor all = sync.group.all_gather(at::stack({mean, variance})).wait().to(at::kDouble);

  Statistics total{at::zeros_like(all[0][0]), at::zeros_like(all[0][0])};
  for (int64_t rank = 0; rank < sync.group.size(); ++rank) {
    const auto count = MessageReader(messages[rank]).number<int64_t>();
    if (count == 0) continue;
    // Chan's formula, which loses no digits where the mean is far from 0.
    total.count += count;
    const double share = static_cast<double>(count) / static_cast<double>(total.count);
    const at::Tensor shift = all[rank][0] - total.mean;
    total.mean.add_(shift, share);
    total.variance.lerp_(all[rank][1], share).addcmul_(shift, shift, share * (1 - share));
  }
  if (total.count < 2) {
    throw InputError(
        "a batch norm has one value for each channel, on all ranks together. Raise batch_size, or "
        "set drop_last.");
  }
  return {total.mean.to(mean.dtype()), total.variance.to(mean.dtype()), total.count};
}

// `weight` and `bias` have the type of the statistics.
struct NormalizeAcrossRanks : torch::autograd::Function<NormalizeAcrossRanks> {
  static at::Tensor forward(AutogradContext* context, const at::Tensor& input,
                            const at::Tensor& weight, const at::Tensor& bias,
                            const Statistics& statistics, double epsilon) {
    context->save_for_backward(
        {input, weight, statistics.mean, statistics.variance.add(epsilon).rsqrt()});
    // A dummy batch is not among the values that the statistics are of.
    context->saved_data["share"] =
        active_sync->has_samples == true ? 1 / static_cast<double>(statistics.count) : 0;
    context->saved_data["group"] = reinterpret_cast<int64_t>(&active_sync->group);
    return at::batch_norm(input, weight, bias, statistics.mean, statistics.variance,
                          /*training=*/false, /*momentum=*/0, epsilon, /*cudnn_enabled=*/false);
  }

  static variable_list backward(AutogradContext* context, const variable_list& upstreams) {
    if (c10::GradMode::is_enabled()) {
      throw Error(
          "a batch norm has no second derivative under trainer.sync_batchnorm. Set that to false, "
          "or use another norm.");
    }
    const variable_list saved = context->get_saved_variables();
    const at::Tensor& input = saved[0];
    const auto spread = [&](const at::Tensor& values) { return along_channels(values, input); };
    const at::Tensor upstream = at_least_float32(upstreams[0]);
    at::Tensor normalized = input.sub(spread(saved[2])).mul_(spread(saved[3]));
    const at::Tensor own = at::stack({upstream.mul(normalized).sum(all_but_channels(input)),
                                      upstream.sum(all_but_channels(input))});
    if (!context->needs_input_grad(0)) return {{}, own[0], own[1], {}, {}};

    // NOLINTNEXTLINE(performance-no-int-to-ptr): the group lasts as long as the process.
    auto& group = *reinterpret_cast<ProcessGroup*>(context->saved_data["group"].toInt());
    meet(group, "backward", input);
    const at::Tensor all = own.clone();
    group.all_reduce(all).wait();
    all.mul_(-context->saved_data["share"].toDouble());
    normalized.mul_(spread(all[0])).add_(spread(all[1])).add_(upstream);
    return {normalized.mul_(spread(saved[1] * saved[3])).to(input.dtype()), own[0], own[1], {}, {}};
  }
};

void move_towards(const at::Tensor& running, const at::Tensor& value, double momentum) {
  // Not counted as a change, since autograd may hold the buffer for another use of the layer.
  if (running.defined()) running.data().copy_(running.to(value.dtype()).lerp(value, momentum));
}

// Returns the output, the mean, and one over the standard deviation.
torch::jit::Stack normalize(const NormOperands& norm) {
  const Statistics statistics = statistics_of(norm.input, *active_sync);
  const auto count = static_cast<double>(statistics.count);
  move_towards(norm.running_mean, statistics.mean, norm.momentum);
  move_towards(norm.running_var, statistics.variance.mul(count / (count - 1)), norm.momentum);
  const at::Tensor& mean = statistics.mean;
  const at::Tensor weight =
      norm.weight.defined() ? norm.weight.to(mean.dtype()) : at::ones_like(mean);
  const at::Tensor bias = norm.bias.defined() ? norm.bias.to(mean.dtype()) : at::zeros_like(mean);
  return {NormalizeAcrossRanks::apply(norm.input, weight, bias, statistics, norm.epsilon), mean,
          statistics.variance.add(norm.epsilon).rsqrt()};
}

void unsynchronized(const c10::OperatorHandle& op, c10::DispatchKeySet /*keys*/,
                    torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard only_once(kSyncBatchNormKey);
  op.callBoxed(stack);
}

void synchronized(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
  const c10::FunctionSchema& schema = op.schema();
  const auto arguments = torch::jit::last(*stack, schema.arguments().size());
  const auto named = [&](const char* name) {
    const std::optional<int> place = schema.argumentIndexWithName(name);
    return place ? arguments[*place] : c10::IValue();
  };
  const auto tensor = [&](const char* name) {
    return named(name).toOptional<at::Tensor>().value_or(at::Tensor());
  };
  // Autograd's threads take on the key, and not the scope.
  if (active_sync == nullptr || !named("training").toBool() || tensor("input").dim() < 2)
    return unsynchronized(op, keys, stack);

  const c10::impl::ExcludeDispatchKeyGuard only_once(kSyncBatchNormKey);
  NormOperands norm{tensor("input"),        tensor("weight"),      tensor("bias"),
                    tensor("running_mean"), tensor("running_var"), named("momentum").toDouble(),
                    named("eps").toDouble()};
  // The functional form returns the new running statistics, and leaves the old.
  const size_t result_count = schema.returns().size();
  if (result_count > 3) {
    norm.running_mean = norm.running_mean.clone();
    norm.running_var = norm.running_var.clone();
  }
  torch::jit::Stack results = normalize(norm);
  results.insert(results.end(), {norm.running_mean, norm.running_var});
  torch::jit::drop(*stack, arguments.size());
  std::move(results.begin(), results.begin() + static_cast<ptrdiff_t>(result_count),
            std::back_inserter(*stack));
}

}  // namespace

SyncBatchNorm::SyncBatchNorm(ProcessGroup& ranks) : group(ranks) {
  static const Registration kNorms(
      kSyncBatchNormKey,
      {"batch_norm", "native_batch_norm", "_native_batch_norm_legit",
       "_native_batch_norm_legit.no_stats", "_native_batch_norm_legit_functional"},
      synchronized);
  // LibTorch computes it by a batch norm.
  static const Registration kInstanceNorm(kSyncBatchNormKey, {"instance_norm"}, unsynchronized);
}

void SyncBatchNorm::enter(ForwardScope& scope) const {
  if (!has_samples) return;
  scope.enter<Assignment<const SyncBatchNorm*>>(active_sync, this);
  scope.enter<DispatchKeyScope>(kSyncBatchNormKey);
}

}  // namespace fulmen::detail
